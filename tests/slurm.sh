#!/usr/bin/env bash
# Try `run_all.sh --slurm` on a private one-node Slurm, and check that a requeued job resumes exactly.
# Run as root on a disposable Debian machine: PYTHON=/path/to/python bash tests/slurm.sh
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd) python=$(command -v "${PYTHON:-python}")
command -v slurmctld >/dev/null || apt-get install -y --no-install-recommends slurmctld slurmd slurm-client munge
work=$(mktemp -d) daemons=()
trap 'scancel --user=root || true; kill "${daemons[@]}" || true; wait; rm -rf "$work"' EXIT
export SLURM_CONF=$work/slurm.conf OMP_NUM_THREADS=1
cd "$work" && chmod 755 . && mkdir state spool
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$work/munge.socket,cred_expire=5
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MailProg=/bin/true
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1
PartitionName=test Nodes=localhost Default=YES State=UP
END
until_true() {
  for _ in $(seq 600); do eval "$1" && return; sleep 0.5; done
  tail -n 20 ./*.log runs/report/*.out; echo "timed out: $1" >&2; exit 1
}
mungekey --create --keyfile=munge.key
munged --foreground --socket="$work/munge.socket" --key-file="$work/munge.key" --pid-file="$work/munge.pid" \
  --seed-file="$work/munge.seed" >munge.log 2>&1 & daemons+=($!)
until_true '[ -S munge.socket ]'
slurmctld -D >slurmctld.log 2>&1 & daemons+=($!)
slurmd -D -N localhost >slurmd.log 2>&1 & daemons+=($!)
until_true 'sinfo --noheader | grep -q idle'

# The smoke budget's runs are too short to interrupt, so this Python lengthens them.
printf '#!/usr/bin/env bash\ncase $1 in *gada.py) set -- "$@" --steps 150 --batch_size 4 --eval_every 50 ;; esac\nexec %q "$@"\n' \
  "$python" >python && chmod +x python
grid() { PYTHON=./python bash "$repo/run_all.sh" --budget smoke --only 'source-steps2-image' "$@"; }
run=demo/source-steps2-image/seed0
grid --slurm
until_true "[ -f runs/$run/metrics.jsonl ]"
scontrol requeue "$(squeue --noheader --name=uda --format=%i)"
until_true "grep -q 'Saved at step' runs/$run/log.txt"
until_true '[ -z "$(squeue --noheader)" ]'
grep 'Source only' runs/report/smoke/tables.md | grep '(1)'
[ -f runs/report/smoke/demo-image/tsne.png ]
eval "$(grid --list --out unbroken)" >/dev/null 2>&1
cmp "runs/$run/model.pt" "unbroken/$run/model.pt"
echo "The requeued job resumed, and its model equals an unbroken run's."
