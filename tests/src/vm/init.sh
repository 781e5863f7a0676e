#!/busybox sh
# shellcheck shell=dash
# The guest's first process. It lays a scratch layer over the host's files, which it mounts
# read-only, and hands over to /job.
set -e
for module in /modules/*; do /busybox insmod "$module"; done

/busybox mkdir /host /scratch /guest
/busybox mount -t virtiofs -o ro host /host
/busybox mount -t tmpfs scratch /scratch
/busybox mkdir /scratch/upper /scratch/work
/busybox mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work guest /guest

[ ! -e /usr-on-host ] || /busybox mount --bind "/host$(/busybox cat /usr-on-host)" /guest/usr
/busybox mount -t proc proc /guest/proc
/busybox mount -t sysfs sysfs /guest/sys
/busybox mount -t bpf bpf /guest/sys/fs/bpf
/busybox mount -t devtmpfs devtmpfs /guest/dev
/busybox ln -s /proc/self/fd /guest/dev/fd
/busybox ln -s fd/0 /guest/dev/stdin
/busybox mkdir /guest/dev/shm
/busybox mount -t tmpfs -o mode=755 run /guest/run
# It may be a link into the /run that is now empty.
/busybox rm -f /guest/etc/resolv.conf
/busybox touch /guest/etc/resolv.conf
/busybox cp /busybox /job /guest/run
exec /busybox switch_root /guest /run/busybox sh /run/job
