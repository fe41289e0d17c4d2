# kubectl create namespace octavo
# kubectl -n octavo create secret generic octavo-link --from-literal=link-secret="$(openssl rand -hex 32)"
# kubectl apply -k k8s
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: octavo
resources:
  - octavo.yaml
# Set newName, and newTag if need be, to where you pushed each image.
images:
  - {name: localhost/octavo-api, newName: localhost/octavo-api}
  - {name: localhost/octavo-engine, newName: localhost/octavo-engine}
  - {name: localhost/octavo-scaler, newName: localhost/octavo-scaler}
  - {name: localhost/octavo-worker-cpu, newName: localhost/octavo-worker-cpu}
