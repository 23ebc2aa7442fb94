apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: any
spec:
  pytorchReplicaSpecs:
    # For a job that has only one of these two roles, keep the template under that one and delete the other.
    Master:
      template: &template
        metadata:
          labels:
            heartbeat/watch: "true"
        spec:
          initContainers:
            - name: heartbeat-library
              image: heartbeat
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
            - name: pytorch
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
    Worker:
      template: *template
