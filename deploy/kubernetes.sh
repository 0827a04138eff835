#!/usr/bin/env bash
# Installs or upgrades the cluster of deploy/kubernetes, in kubectl's current context. See docs/tasks/deploy.md.
set -euo pipefail

manifests=$(dirname "$0")/kubernetes
component=app.kubernetes.io/component

fail() {
	echo "$1" >&2
	exit "${2:-1}"
}

kube() { kubectl --namespace quire "$@"; }

# await_health returns once the cluster could lose a node.
await_health() {
	kube exec -i deployment/broker -- quire cluster status --wait --timeout 10m \
		--tls-ca /etc/quire/ca.crt --token-file /dev/stdin <"$secrets/admin.token"
}

install() {
	local existing
	existing=$(kube get statefulset/bookie --ignore-not-found --output name)
	[[ -z $existing ]] || fail "the cluster is installed already; use upgrade"
	kube apply --kustomize "$manifests" --selector "!$component"
	kube create secret generic quire-tls --from-file "$secrets/node" --dry-run=client --output yaml |
		kube apply --filename -
	kube apply --kustomize "$manifests"
	# The manifests give no size, so that applying them never changes it. Kubernetes begins with one of each.
	kube scale statefulset/bookie --current-replicas 1 --replicas 3
	kube scale deployment/broker --current-replicas 1 --replicas 2
	for workload in statefulset/metastore statefulset/bookie deployment/broker; do
		kube rollout status "$workload"
	done
	await_health
}

# keep_size drops a size from kubectl's record of the last manifest applied. Otherwise kubectl
# would see that the field has been removed, and Kubernetes would go back to one pod.
keep_size() {
	local last
	last=$(kube apply view-last-applied "$1" --output yaml)
	sed '/^  replicas:/d' <<<"$last" | kube apply set-last-applied --filename -
}

# hold lets only the pods of a StatefulSet from a given number up be replaced.
hold() {
	kube patch "statefulset/$1" --patch '{"spec":{"updateStrategy":{"rollingUpdate":{"partition":'"$2"'}}}}'
}

# roll replaces a StatefulSet's pods one at a time. A pod is ready before repairs have
# finished, so each waits for the cluster's health too.
roll() {
	local size
	size=$(kube get "statefulset/$1" --output 'jsonpath={.spec.replicas}')
	hold "$1" "$size"
	kube apply --kustomize "$manifests" --selector "$component=$1"
	for ((pod = size - 1; pod >= 0; pod--)); do
		hold "$1" "$pod"
		kube rollout status "statefulset/$1"
		await_health
	done
}

upgrade() {
	await_health
	keep_size statefulset/bookie
	keep_size deployment/broker
	# Only the three workloads have the label, so this restarts nothing.
	kube apply --kustomize "$manifests" --selector "!$component"
	roll metastore
	roll bookie
	kube apply --kustomize "$manifests" --selector "$component=broker"
	kube rollout status deployment/broker
	await_health
}

[[ $# -eq 2 && $1 =~ ^(install|upgrade)$ ]] || fail "usage: $0 install|upgrade SECRETS_DIR" 2
secrets=$2
[[ -r $secrets/admin.token ]] || fail "cannot read $secrets/admin.token; give the directory of quire security init"
"$1"
