apiVersion: v1
kind: Service
metadata:
  name: broker
spec:
  selector:
    app.kubernetes.io/component: broker
  ports:
    - {name: thrift, port: 7650, targetPort: thrift}
    - {name: http, port: 7680, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: broker
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: broker
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: broker
  # An upgrade applies one role at a time by this label.
  labels:
    app.kubernetes.io/component: broker
spec:
  # There is no size here, or an apply would undo kubectl scale.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/component: broker
  template:
    metadata:
      labels:
        app.kubernetes.io/component: broker
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/component: broker
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/component: broker
      containers:
        - name: broker
          image: quire
          args:
            - serve
            - broker
            - --listen=:7650
            - --advertise=$(POD_IP):7650
            # Kafka clients check the host name, and the certificate has the service's.
            - --kafka-advertise=broker.quire:7650
          envFrom:
            - configMapRef: {name: quire}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: thrift, containerPort: 7650}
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
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/quire, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: quire-tls, defaultMode: 0440}
