"""How a sidecar and the monitor that it dials show each other that they have the token. See join.proto.

The sidecar takes orders over this connection, so it needs proof as much as the monitor does. A bearer token
would prove nothing in that direction: whatever listens at the monitor's address could just send it back.
"""

import hmac
from typing import Literal, NamedTuple

NONCE_BYTES = 16
HANDSHAKE_SECONDS = 30.0

Side = Literal[b"sidecar", b"monitor"]


class Nonces(NamedTuple):
    monitor: bytes
    sidecar: bytes

    def proof(self, side: Side, token: str) -> bytes:
        return hmac.digest(token.encode(), side + self.monitor + self.sidecar, "sha256")

    def accepts(self, proof: bytes, side: Side, token: str | None) -> bool:
        return token is not None and hmac.compare_digest(proof, self.proof(side, token))
