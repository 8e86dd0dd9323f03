# Needs the image from the Containerfile, and a secret with the API key. See docs/deploying.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: relight
spec:
  replicas: 1
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: {app: relight}
  template:
    metadata:
      labels: {app: relight}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # The wait in preStop, then --shutdown-timeout, and 10 s to spare.
      terminationGracePeriodSeconds: 75
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: relight
          image: relight
          imagePullPolicy: IfNotPresent
          args: [HuggingFaceTB/SmolLM2-360M-Instruct, --shutdown-timeout=60, --log-format=json]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: relight, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # relight sizes its threads and its cache to these. For a GPU, add nvidia.com/gpu: 1.
            limits: {cpu: "2", memory: 4Gi}
          # The port opens at once, but answers only when the model has loaded. This allows 30 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          # /health holds while an engine is replaced, so the pod is not killed with its streams.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # /ready fails then, but an ordinary recovery is over before the third probe.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 3
          # After SIGTERM new requests get a 503, so the Service must first have stopped sending any.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # A persistent volume would keep the model and the crash reports.
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: relight
spec:
  selector: {app: relight}
  ports:
    - {name: http, port: 8000, targetPort: http}
