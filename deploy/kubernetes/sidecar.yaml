# For clusters that forbid hostPID, from Kubernetes 1.30. It reports to the chart's monitor.
# Give the container "app" your own image and command: it needs nothing of Heartbeat's. Replace "heartbeat:local" with
# the image that you pushed, and "example" with the name of your workload.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: example
spec:
  replicas: 3
  selector:
    matchLabels:
      app: example
  template:
    metadata:
      labels:
        app: example
        heartbeat/watch: "false" # Where there are node agents too, they leave it to its sidecar.
    spec:
      automountServiceAccountToken: false
      # With this and one user for all containers, the sidecar can see the app's processes.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: heartbeat-library
          image: heartbeat:local
          args: [copy-library, /run/heartbeat]
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: heartbeat, mountPath: /run/heartbeat }
        - name: heartbeat
          image: heartbeat:local
          restartPolicy: Always
          args:
            - agent
            - --containers
            - --dir=/run/heartbeat/workers
            - --leaving-file=/run/heartbeat/leaving
            - --report-to=heartbeat-monitor.heartbeat.svc
          env:
            - { name: HEARTBEAT_TOKEN_FILE, value: /etc/heartbeat-token/token }
          # The kubelet runs this as soon as the pod is deleted, so that the app's end is no failure.
          lifecycle:
            preStop:
              exec:
                command: [touch, /run/heartbeat/leaving]
          # It asks only about the sidecar. There is no readiness or start-up probe, because with one a
          # fault of the sidecar would take the pod out of service or keep the app from starting.
          livenessProbe:
            httpGet: { path: /healthz, port: 7511 }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 20m, memory: 96Mi }
            limits: { memory: 256Mi }
          securityContext: *restricted
          volumeMounts:
            - { name: heartbeat, mountPath: /run/heartbeat }
            - { name: heartbeat-state, mountPath: /var/lib/heartbeat }
            - { name: heartbeat-token, mountPath: /etc/heartbeat-token, readOnly: true }
      containers:
        - name: app
          image: python:3.12-slim
          command: [python3, -m, http.server]
          env:
            - { name: HEARTBEAT_GROUP, value: example }
            - name: HEARTBEAT_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - { name: HEARTBEAT_RUN_DIR, value: /run/heartbeat/workers }
          # So that the sidecar's hook comes before the app's SIGTERM. A hook of your own that takes as long will do.
          lifecycle:
            preStop:
              sleep: { seconds: 5 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: heartbeat, mountPath: /run/heartbeat }
            # Python looks for modules at PREFIX/lib/pythonXY.zip, where there is normally nothing. For a Python under
            # another prefix, such as /opt/conda, add a line with its own path.
            - { name: heartbeat, subPath: start, readOnly: true, mountPath: /usr/lib/python310.zip }
            - { name: heartbeat, subPath: start, readOnly: true, mountPath: /usr/lib/python311.zip }
            - { name: heartbeat, subPath: start, readOnly: true, mountPath: /usr/lib/python312.zip }
            - { name: heartbeat, subPath: start, readOnly: true, mountPath: /usr/lib/python313.zip }
            - { name: heartbeat, subPath: start, readOnly: true, mountPath: /usr/lib/python314.zip }
            - { name: heartbeat, subPath: start, readOnly: true, mountPath: /usr/local/lib/python310.zip }
            - { name: heartbeat, subPath: start, readOnly: true, mountPath: /usr/local/lib/python311.zip }
            - { name: heartbeat, subPath: start, readOnly: true, mountPath: /usr/local/lib/python312.zip }
            - { name: heartbeat, subPath: start, readOnly: true, mountPath: /usr/local/lib/python313.zip }
            - { name: heartbeat, subPath: start, readOnly: true, mountPath: /usr/local/lib/python314.zip }
      volumes:
        - name: heartbeat
          emptyDir: { medium: Memory }
        - name: heartbeat-state
          emptyDir: {}
        - name: heartbeat-token
          secret: { secretName: heartbeat-token }
