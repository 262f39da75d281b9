# Starts dockerd with the given options. This replaces the image's own entry point, which would listen
# on the network and, on cgroup v2, put sandboxes outside the pod's limits.
set -eu

# On cgroup v2 a privileged container sees the node's whole tree, so dockerd must be told which part is ours.
# On v1 it sees only its own.
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  own=$(sed -n 's/^0:://p' /proc/self/cgroup)
  cd "/sys/fs/cgroup$own"
  mkdir -p engine
  # A cgroup that holds a process cannot give controllers to its children, and a probe may join it at any time.
  tries=0
  until
    for process in $(cat cgroup.procs); do echo "$process" >engine/cgroup.procs || true; done
    sed 's/[^ ][^ ]*/+&/g' cgroup.controllers >cgroup.subtree_control
  do
    [ $((tries += 1)) -lt 20 ]
  done
  # When memory runs out, the kernel is to end one sandbox, and not the whole container.
  [ ! -e memory.oom.group ] || echo 0 >memory.oom.group
  cd /
  set -- "$@" --cgroup-parent="${own%/}/sandboxes"
fi

# Kubernetes can give this container a higher OOM score than the sandboxes have.
echo -500 2>/dev/null >/proc/self/oom_score_adj || true
# dockerd would raise the node's limits on keys.
mount -o bind /proc/sys/kernel /proc/sys/kernel
mount -o remount,bind,ro /proc/sys/kernel
mount --make-rshared /
export container=docker  # Or dockerd would try to load an AppArmor profile into the node's kernel.

# Sandboxes use no network of Docker's: their connections go through the worker.
exec docker-init -- dockerd --bridge=none --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false "$@"
