apiVersion: v1
kind: Namespace
metadata:
  name: quire
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Other pods reach only the brokers' port and the HTTP port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: quire
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: quire
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: quire
    - ports:
        - port: 7650
        - port: 7680
