# For metrics and health checks only: requests arrive over NATS.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "aw-serve.name" . }}
  labels: {{- include "aw-serve.labels" . | nindent 4 }}
spec:
  selector: {{- include "aw-serve.selector" . | nindent 4 }}
  ports:
    - name: http
      port: 9464
      targetPort: http
