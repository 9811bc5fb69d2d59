# shellcheck shell=bash
# Sourced by scripts/quickstart for --pool.

worker() {
    local key=()
    [[ $1 == 1 ]] || key=(-key w1/set.key)
    show ptsconfigure --home "w$1" -init "${key[@]}" -param "NODE_NAME=w$1,LISTEN=$2.$1,PORT=$3,POOL=$4"
    start "w$1"
    until pts --home "w$1" status 2>/dev/null | grep -q 'this worker is up'; do kill -0 "${daemons[-1]}"; done
}

# Takes what to store, the first three numbers of the loopback addresses to use, and a port.
try_pool() {
    local source=$1 net=$2 port=$3 url=http://$2.9:23379 peer=http://$2.9:23380 number
    echo "\$ etcd &"
    etcd --data-dir etcd --listen-client-urls "$url" --advertise-client-urls "$url" --listen-peer-urls "$peer" \
        --initial-advertise-peer-urls "$peer" --initial-cluster "default=$peer" 2>etcd.log &
    daemons+=($!)
    for number in 1 2 3; do worker $number "$net" "$port" "$url"; done
    export PTS_HOME=w1
    show pts pool set REPAIR_AFTER=1s
    show pts table put demo.sample "$source"
    show pts pool status

    echo -e "\n\$ kill -9 w3"
    disown "${daemons[-1]}"
    kill -9 "${daemons[-1]}"
    unset 'daemons[-1]'
    show pts table get demo.sample back
    show diff -r --no-dereference "$source" back
    show pts pool wait

    echo
    worker 4 "$net" "$port" "$url"
    show pts pool wait
    show pts pool status
    echo -e "\nThe table survived w3, got its spare copy back, and has spread to w4."
}
