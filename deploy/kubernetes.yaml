# Tideline's workers on Kubernetes. Replace each value that starts with "my-";
# docs/reference/deploy.md has the steps.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tideline
  annotations:
    # GKE's Workload Identity: the pods act as this Google service account, with no key.
    iam.gke.io/gcp-service-account: tideline@my-project.iam.gserviceaccount.com
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tideline-worker
  labels:
    app.kubernetes.io/name: tideline-worker
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: tideline-worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tideline-worker
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      serviceAccountName: tideline
      automountServiceAccountToken: false
      # Or a Service named tideline-something would set TIDELINE_* variables.
      enableServiceLinks: false
      # On SIGTERM a worker finishes its writes and records its positions, so
      # that the next one repeats nothing.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tideline-worker
      containers:
        - name: worker
          image: my-registry/tideline:my-version
          env:
            - name: TEMPORAL_ADDRESS
              value: my-namespace.my-account.tmprl.cloud:7233
            - name: TEMPORAL_NAMESPACE
              value: my-namespace.my-account
            # Remove this, and its volume, for a Temporal server that takes no API key.
            - name: TIDELINE_TEMPORAL_API_KEY_FILE
              value: /var/run/tideline/temporal/api-key
            - name: TIDELINE_SECRETS_DIR
              value: /var/run/tideline/secrets
            - name: TIDELINE_METRICS_ADDRESS
              value: 0.0.0.0:9464
            - name: TIDELINE_LOG_FORMAT
              value: json
            # Below the limit, so that Go collects garbage before the kernel kills.
            - name: GOMEMLIMIT
              value: 900MiB
          ports:
            - name: metrics
              containerPort: 9464
          resources:
            requests:
              cpu: 500m
              memory: 1Gi
            limits:
              memory: 1Gi
          # The port opens once the worker has reached Temporal.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 30
          # Neither asks about a pipeline: no restart mends a sink that is down.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # No subPath: Kubernetes does not update a file that is mounted with one.
          volumeMounts:
            - {name: secrets, mountPath: /var/run/tideline/secrets, readOnly: true}
            - {name: temporal, mountPath: /var/run/tideline/temporal, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        # The parquet sink gathers up to 1 GiB for each pipeline here.
        - name: scratch
          emptyDir: {}
        # A pipeline can name any of these, so Temporal's key is kept apart.
        - name: secrets
          secret: {secretName: tideline-secrets, optional: true, defaultMode: 0440}
        - name: temporal
          secret: {secretName: tideline-temporal, defaultMode: 0440}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tideline-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: tideline-worker
