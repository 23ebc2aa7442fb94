"""The paths of the gRPC methods that are called with bytes, without a generated stub."""

PING = "/heartbeat.v1.HeartbeatService/Ping"
PING_STREAM = "/heartbeat.v1.HeartbeatService/PingStream"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
GET_STACKS = "/heartbeat.v1.HeartbeatService/GetStacks"
GET_WORKER = "/heartbeat.v1.MonitorService/GetWorker"
HOLD = "/heartbeat.v1.MonitorService/Hold"
SHUTDOWN = "/heartbeat.v1.MonitorService/Shutdown"
