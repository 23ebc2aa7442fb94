# A patch that gives a Deployment's pods the adapters of `--auto`, for the node agent to read. It fits a StatefulSet too.
# Replace "heartbeat:local" with the image that you pushed, and "app" with the name of your container. Then:
#   kubectl patch deployment NAME --patch-file deployment.yaml
spec:
  template:
    metadata:
      labels:
        heartbeat/watch: "true"
    spec:
      initContainers:
        - name: heartbeat-library
          image: heartbeat:local
          args: [copy-library, /run/heartbeat]
          resources:
            requests: { cpu: 50m, memory: 64Mi }
            limits: { memory: 64Mi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: { type: RuntimeDefault }
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: heartbeat, mountPath: /run/heartbeat }
      containers:
        - name: app
          env:
            - { name: HEARTBEAT_RUN_DIR, value: /run/heartbeat/workers }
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
