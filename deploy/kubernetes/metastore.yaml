apiVersion: v1
kind: Service
metadata:
  name: metastore
spec:
  clusterIP: None
  # A node must be reachable in order to become ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/component: metastore
  ports:
    - {name: thrift, port: 7652, targetPort: thrift}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: metastore
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: metastore
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: metastore
  # An upgrade applies one role at a time by this label.
  labels:
    app.kubernetes.io/component: metastore
spec:
  replicas: 3
  serviceName: metastore
  # Nodes start in any order, and one that is not ready must not hold up the rest.
  podManagementPolicy: Parallel
  # Gives a restarted node time to catch up before the next is stopped.
  minReadySeconds: 30
  selector:
    matchLabels:
      app.kubernetes.io/component: metastore
  template:
    metadata:
      labels:
        app.kubernetes.io/component: metastore
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # Two on one machine would fail together.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: metastore
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/component: metastore
      containers:
        - name: metastore
          image: quire
          args:
            - serve
            - metastore
            - --listen=:7652
            - --id=$(POD)
          envFrom:
            - configMapRef: {name: quire}
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: thrift, containerPort: 7652}
            - {name: http, containerPort: 7680}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: HTTPS}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/quire}
            - {name: tls, mountPath: /etc/quire, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: quire-tls, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
