# A Kubernetes of one node. scripts/test-kubernetes runs this as the first process of new namespaces,
# so no mount, address or firewall rule made here is seen outside, and all of it ends with this process.
set -euo pipefail
[ $$ = 1 ] || { echo "Run scripts/test-kubernetes." >&2; exit 1; }
work=$1 debian=$2
node=10.244.0.1 pods=10.244.0.0/24 services=10.96.0.0/24
cd "$work"
export KUBECONFIG=$work/kubeconfig
export LD_LIBRARY_PATH=$debian/usr/lib/$(uname -m)-linux-gnu:$debian/lib/$(uname -m)-linux-gnu

start() { "$@" >"$1.log" 2>&1 & }
await() { until "$@" >/dev/null 2>&1; do sleep 0.3; done; }

# --- Mounts

is_unified=$([ -e /sys/fs/cgroup/cgroup.controllers ] && echo true || echo false)
mount -t sysfs sysfs /sys
if $is_unified; then
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  mkdir /sys/fs/cgroup/init
  for process in $(</sys/fs/cgroup/cgroup.procs); do echo "$process" >/sys/fs/cgroup/init/cgroup.procs || true; done
  sed 's/[^ ][^ ]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
else
  mount -t tmpfs cgroups /sys/fs/cgroup
  for controllers in $(cut -d: -f2 /proc/self/cgroup); do
    mkdir "/sys/fs/cgroup/${controllers#name=}"
    mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup "/sys/fs/cgroup/${controllers#name=}"
  done
fi
mount -t tmpfs run /run
for folder in var/lib var/log; do mkdir -p $folder && mount --bind $folder /$folder; done

# The kubelet wants these values, and would set them for the whole machine. It is shown files that have them.
for folder in vm kernel; do mount -o bind,ro /proc/sys/$folder /proc/sys/$folder; done
mkdir sysctl
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  path=${setting%=*}
  echo "${setting#*=}" >"sysctl/${path##*/}"
  mount --bind "sysctl/${path##*/}" "/proc/sys/$path"
done
mount --make-rshared /

# --- Network

hostname node
ip link set lo up
ip link add cni0 address 02:00:00:00:00:01 type bridge
ip address add $node/24 dev cni0
ip link set cni0 up
ip route add $services dev cni0
mkdir cni hosts
cat >cni/bridge.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
  "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "$pods"}}]}
END
start dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --hostsdir="$work/hosts" --local=/#/ \
  --listen-address=$node --bind-interfaces

# --- The control plane

openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=cluster -addext subjectAltName=IP:127.0.0.1 \
  -keyout tls.key -out tls.crt 2>/dev/null
token=$(openssl rand -hex 24)
echo "$token,admin,admin,system:masters" >tokens.csv
cat >kubeconfig <<END
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: admin}}]
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $work/tls.crt}}]
users: [{name: admin, user: {token: "$token"}}]
END
chmod 600 kubeconfig
start etcd --data-dir etcd --unsafe-no-fsync
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=$node \
  --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv --authorization-mode=RBAC \
  --service-account-issuer=test --service-account-key-file=tls.key --service-account-signing-key-file=tls.key \
  --service-cluster-ip-range=$services --allow-privileged --kubelet-preferred-address-types=InternalIP

# --- The node. Root may lack CAP_SYS_RESOURCE, so nothing asks for a lower OOM score or more open files.

cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]  # It would make /opt/containerd.
grpc.address = "$work/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "toolcell.test/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "$debian/usr/lib/cni", conf_dir = "$work/cni"}
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$work/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: $(</proc/self/oom_score_adj)
maxOpenFiles: $(ulimit -Hn)
evictionHard: {memory.available: 0%}
imageGCHighThresholdPercent: 100
volumePluginDir: $work/volume-plugins
resolvConf: ""
clusterDNS: [$node]
clusterDomain: cluster.local
END
start containerd --config containerd.toml
await kubectl get --raw /readyz
start kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
  --service-account-private-key-file=tls.key --flex-volume-plugin-dir="$work/volume-plugins" --pvclaimbinder-sync-period=1s
start kube-scheduler --kubeconfig=kubeconfig --leader-elect=false --secure-port=0
start kubelet --config=kubelet.yaml --kubeconfig=kubeconfig --node-ip=$node
start kube-proxy --kubeconfig=kubeconfig --cluster-cidr=$pods --conntrack-max-per-core=0 \
  --oom-score-adj="$(</proc/self/oom_score_adj)"

# In place of CoreDNS.
kubectl get services --all-namespaces --watch \
  --output='jsonpath={.spec.clusterIP} {.metadata.name}.{.metadata.namespace}.svc.cluster.local{"\n"}' |
  while read -r address name; do echo "$address $name" >"hosts/$name"; done &

await kubectl wait node/node --for=condition=Ready --timeout=1s
await kubectl get serviceaccount default
touch ready
wait
