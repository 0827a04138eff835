# Checked against the Kubernetes API's types, but never run on a live cluster.
# See docs/tasks/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: quire

resources:
  - namespace.yaml
  - metastore.yaml
  - bookie.yaml
  - broker.yaml

# Point this at where you have pushed the image that `make image` builds.
images:
  - name: quire
    newName: quire
    newTag: local

labels:
  - pairs:
      app.kubernetes.io/name: quire
    includeSelectors: true

configMapGenerator:
  - name: quire
    literals:
      - QUIRE_TLS_DIR=/etc/quire
      - QUIRE_HTTP=:7680
      - QUIRE_METASTORE=metastore-0.metastore:7652,metastore-1.metastore:7652,metastore-2.metastore:7652
      - QUIRE_PEERS=metastore-0=metastore-0.metastore:7652,metastore-1=metastore-1.metastore:7652,metastore-2=metastore-2.metastore:7652
