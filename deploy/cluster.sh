#!/usr/bin/env bash
# Runs the cluster in compose.yaml, for the Makefile.
#
#   cluster.sh up | down | destroy | scale bookie|broker COUNT
set -euo pipefail

project=${PROJECT:-quire}
port=${PORT:-7650}
file=$(dirname "$0")/compose.yaml
export QUIRE_IMAGE=${IMAGE:-quire:local}
root=$(cd "$(dirname "$0")/.." && pwd)
export QUIRE_SECRETS=$root/secrets/$project

fail() {
	echo "$*" >&2
	exit 1
}

compose() { "${tool[@]}" --file "$file" --project-name "$project" --profile spare "$@"; }

quire() {
	compose exec -T broker-1 quire "$@" --tls-ca /etc/quire/ca.crt --token-file /dev/stdin <"$QUIRE_SECRETS/admin.token"
}

# secure makes the cluster's secrets, unless it has them.
secure() {
	[[ -e $QUIRE_SECRETS ]] && return
	[[ -z $(containers) ]] || fail "$QUIRE_SECRETS is missing, and containers still use it: run make down, and new secrets will be made"
	"$root/bin/quire" security init "$QUIRE_SECRETS"
	# The containers have a user of their own. The directory above keeps others out.
	chmod -R a+rX "$QUIRE_SECRETS/node"
}

# most ROLE prints how many nodes of a role compose.yaml has room for.
most() { sed '/^volumes:/,$d' "$file" | grep -c "^  $1-[0-9]*:"; }

# The size must outlast `down`, and belongs with the data, not with a checkout.
# So an empty volume marks each bookie and broker that is one of the cluster's.
enrol() { docker volume create --label "quire.member-of=$project" "${project}_member-$1" >/dev/null; }

dismiss() { docker volume rm "${project}_member-$1" >/dev/null; }

# members [ROLE] prints the marked nodes, in order.
members() {
	docker volume ls --quiet --filter "label=quire.member-of=$project" |
		sed -n "s/^${project}_member-\(${1:-}.*\)/\1/p" | sort
}

# start runs every node that is not running, and waits until the cluster is healthy.
start() {
	local nodes node brokers=
	nodes=$(members)
	# One that never started, as when its port was taken, would keep that port.
	for node in $(containers --filter status=created); do docker rm "$node" >/dev/null; done
	# Compose 1 cannot recreate a container on a recent engine.
	# shellcheck disable=SC2086 # One word for each node.
	compose up --detach --no-recreate metastore-{1,2,3} $nodes
	for node in metastore-{1,2,3} $nodes; do await "$node"; done
	quire cluster status --wait --timeout 5m
	for node in $(members broker); do
		brokers+=${brokers:+,}$(docker port "$(container "$node")" 7650)
	done
	printf '\nFrom this machine:  export QUIRE_BROKERS=%s QUIRE_TLS_CA=%q QUIRE_TOKEN_FILE=%q\n' \
		"$brokers" "$QUIRE_SECRETS/ca.crt" "$QUIRE_SECRETS/admin.token"
	if ((port)); then
		# shellcheck disable=SC2016 # The user's shell reads the token, so that it is not printed.
		printf 'A Kafka client:     kcat -L -b %s %s -X ssl.ca.location=%q -X sasl.password="$(cat %q)"\n' \
			"$QUIRE_KAFKA_ADVERTISE" '-X security.protocol=SASL_SSL -X sasl.mechanism=PLAIN -X sasl.username=quire' \
			"$QUIRE_SECRETS/ca.crt" "$QUIRE_SECRETS/admin.token"
	fi
	printf 'The console:        https://%s\n' "$(docker port "$(container broker-1)" 7680)"
	printf 'From a container:   docker run --network %s_default --env QUIRE_BROKERS=%s ...\n' \
		"$project" "$(members broker | sed 's/$/:7650/' | paste -sd, -)"
}

containers() { docker ps --all --quiet --filter "label=com.docker.compose.project=$project" "$@"; }

container() { containers --filter "label=com.docker.compose.service=$1" "${@:2}"; }

# await NODE waits until a node is ready. The cluster can be healthy before a new one has joined.
await() {
	local id why deadline=$((SECONDS + 120))
	id=$(container "$1")
	until why=$(docker exec "$id" quire health 2>&1); do
		((SECONDS < deadline)) || fail "$1 is not ready: $why; see docker logs $id"
		sleep 0.5
	done
}

# retire NODE drains a node, and only then removes it and its data.
retire() {
	case $1 in
	bookie-*) quire cluster drain "$1:7651" ;;
	broker-*) quire cluster drain "$1:7650" ;;
	esac
	compose rm --stop --force "$1"
	docker volume rm --force "${project}_$1" >/dev/null
	dismiss "$1"
}

scale() {
	local role=$1 count=$2 node i
	[[ $count =~ ^[1-9]$ ]] && ((count <= $(most "$role"))) ||
		fail "give the number of ${role}s, from 1 to $(most "$role"): make scale-${role}s N=3"
	[[ $(container broker-1 --filter status=running) ]] || fail 'broker-1 is not running: run make up'
	for node in $(members "$role" | sort -r); do
		if ((${node#*-} > count)); then retire "$node"; fi
	done
	for ((i = 1; i <= count; i++)); do enrol "$role-$i"; done
	start
}

command -v docker >/dev/null || fail 'this needs Docker'
docker info >/dev/null 2>&1 || fail 'the Docker engine does not answer: see docker info'
if docker compose version >/dev/null 2>&1; then
	tool=(docker compose)
elif command -v docker-compose >/dev/null; then
	tool=(docker-compose)
else
	fail 'this needs Docker Compose: the v2 plugin, or docker-compose 1.29'
fi

[[ $project =~ ^[a-z0-9][a-z0-9_-]*$ ]] || fail "PROJECT is '$project': use lower-case letters, digits, - and _"
[[ $port =~ ^(0|[1-9][0-9]{0,4})$ ]] && ((port + 30 <= 65535)) ||
	fail "PORT is '$port': give the first broker's port, or 0 for any that are free"
for ((i = 1; i <= $(most broker); i++)); do
	export "QUIRE_PORT_$i=$((port ? port + i - 1 : 0))"
done
# A port that Docker chooses is known too late. The brokers then give Kafka clients their names in the network.
if ((port)); then export QUIRE_KAFKA_ADVERTISE=127.0.0.1:$port; fi
export QUIRE_CONSOLE_PORT=$((port ? port + 30 : 0))

case ${1:-}:${2:-} in
up:)
	secure
	[[ $(members bookie) ]] || for i in 1 2 3; do enrol "bookie-$i"; done
	[[ $(members broker) ]] || for i in 1 2; do enrol "broker-$i"; done
	start
	;;
down:)
	# Brokers and bookies stop quickly while there is a metastore to tell.
	for role in broker bookie; do
		# shellcheck disable=SC2046 # One word for each node.
		compose stop $(members $role)
	done
	compose down
	;;
destroy:)
	compose down --volumes --timeout 0
	for node in $(members); do dismiss "$node"; done
	rm -rf "$QUIRE_SECRETS"
	;;
scale:bookie | scale:broker) scale "$2" "${3:-}" ;;
*) fail 'usage: cluster.sh up | down | destroy | scale bookie|broker COUNT' ;;
esac
