#!/usr/bin/env bash
# The experiment grid, then its tables and figures. Written for bash 3.2, which macOS ships.
usage() { cat <<'END'
usage: bash run_all.sh [flags]       The same command resumes. PYTHON names the interpreter.
  --budget B      smoke: minutes, no download; short: hours on a CPU; paper: the papers' lengths
                  (default: paper with a GPU, short without)
  --only PATTERN  only the jobs whose <task>/<variant>/seed<k> matches this regular expression
  --jobs N        jobs side by side, each with one GPU or a share of the cores
  --list          print one self-contained command for each job, and run nothing
  --slurm         submit the jobs to Slurm, with the report as a dependent job
  --sbatch FLAGS  flags for sbatch (default: --gpus=1 for the paper budget)
  --report        train nothing: only make the tables and figures
  --results       also copy the finished runs into the repository's results/ and rebuild that
  --source DIR --target DIR [--target_test DIR]    compare the methods on your own data
  --out DIR       default: runs
  --data_dir DIR  default: datasets
END
}
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
absolute() { case $1 in /*) printf %s "$1" ;; *) printf %s "$PWD/$1" ;; esac; }

here=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
budget='' only='' jobs='' mode=run job='' results='' source='' target='' target_test='' out=runs data_dir=datasets
unset sbatch
while [ $# -gt 0 ]; do
  case $1 in
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
    --budget | --only | --jobs | --job | --sbatch | --source | --target | --target_test | --out | --data_dir)
      [ $# -gt 1 ] || die "$1 needs a value."
      printf -v "${1#--}" %s "$2"; shift ;;
    --list | --slurm | --report) mode=${1#--} ;;
    --results) results=1 ;;
    -h | --help) usage; exit ;;
    *) usage >&2; die "unknown argument $1" ;;
  esac
  shift
done
[[ $budget =~ ^(smoke|short|paper)$ || -z $budget ]] || die "--budget is smoke, short or paper, not $budget."
[[ ${jobs:-1} =~ ^[1-9][0-9]*$ ]] || die "--jobs needs a positive number, not $jobs."
[[ -z $source$target$target_test || (-n $source && -n $target) ]] || die "your own data needs both --source and --target."
[[ -n $results && (-n $source || $budget == smoke) ]] && die "--results is for the short and paper budgets of the built-in tasks."
[[ $mode == slurm ]] && ! command -v sbatch >/dev/null && die "--slurm needs sbatch, which is not on the PATH."
python=$(command -v "${PYTHON:-python}" || { [ -z "$PYTHON" ] && command -v python3; }) || die "${PYTHON:-python} was not found. Set PYTHON."
python=$(absolute "$python") out=$(absolute "$out") data_dir=$(absolute "$data_dir") gpus=0
if [[ -z $budget || ($mode == run && ${jobs:-1} -gt 1) ]]; then
  gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())') || die "$python cannot import torch. Set PYTHON."
fi
[ -n "$budget" ] || { [ "$gpus" -gt 0 ] && budget=paper || budget=short; }

# The grid. A job is a run, and perhaps DIRT-T after it. Folders are named as the scripts name them.

names=() commands=() refined=() refinements=() headings=() places=()
suffix() { printf ' %s' "$@" | sed 's/ --no-/-no_/g; s/ --recipe /-/; s/ --/-/g; s/ //g'; }

# add METHOD [FLAGS, --recipe first and the rest in name order] uses kind, task, seed, fold, and dirtt's flags.
add() {
  local method=$1 script=gada.py name command inputs=(--task "$task") second='' after=''; shift
  [ "$kind" = audio ] && script=wgan_asc.py
  [ "${#places[@]}" -gt 0 ] && inputs=("${places[@]}")
  if [ "${fold:-5}" != 5 ]; then
    if [ "$1" = --recipe ]; then set -- "$1" "$2" --fold "$fold" "${@:3}"; else set -- --fold "$fold" "$@"; fi
  fi
  name=$method$(suffix "$@")
  [ "$task $method" = "demo source" ] && name=$name-$kind
  # shellcheck disable=SC2086  # dirtt holds several words
  [ -n "${dirtt+set}" ] && after=$task/$name+dirtt$(suffix $dirtt)/seed$seed
  name=$task/$name/seed$seed
  [[ -z $only || $name =~ $only ]] || return 0
  printf -v command '%q ' "$python" "$here/$script" "${inputs[@]}" --method "$method" "$@" --seed "$seed" \
    --data_dir "$data_dir" --out "$out/$name"
  # shellcheck disable=SC2086
  [ -n "$after" ] && printf -v second '%q ' "$python" "$here/dirtt.py" --init "$out/$name" $dirtt --out "$out/$after"
  names+=("$name") commands+=("${command% }") refined+=("$after") refinements+=("${second% }")
  headings+=("$kind${source:+ own}")
}

# shellcheck disable=SC2086  # the lengths hold several words
{
  audio() {  # the paper recipe's lengths, then plus's
    add source $1; add source --recipe plus $2; add bands $1; add audasc $1; add wgan $1
    [ -n "$source" ] || add wgan --lambda_d 0 $1
    add wgan --recipe plus $2
  }
  images() {  # the paper recipe's lengths, plus's, then DIRT-T's
    add source $1
    [[ $budget == short && $seed != 0 ]] || add dann $1
    for method in vada gada; do
      if [ "$task" = cifar-stl ]; then add $method $1; else dirtt=$3 add $method $1; fi
    done
    add gada --recipe plus $2
    [[ $budget == short && $seed != 0 ]] || add source --recipe plus $2
  }
  ablation() { add vada $1 --no-vat; add vada --no-entropy $1; add gada --no-entropy $1 --no-vat; }
}

seed=0 fold='' seeds=0 report=$out/report/$budget
tiny_audio="--pretrain_steps 2 --steps 2" tiny="--steps 2" tiny_dirtt="--interval 1 --steps 2"
[ "$budget" = paper ] && seeds="0 1 2"
if [ -n "$source" ]; then
  places=(--source "$(absolute "$source")" --target "$(absolute "$target")")
  [ -n "$target_test" ] && places+=(--target_test "$(absolute "$target_test")")
  # Reading the files once here finds their kind and the task's name, and reports bad ones before any job starts.
  found=$(cd "$here" && "$python" -c '
import contextlib, pathlib, data
args = data.flags("", ["own"]).parse_args()
counts = {"audio": 0, "image": 0}
with data.clean_errors():
    for kind in counts:
        with contextlib.suppress(data.InputError), contextlib.redirect_stderr(None):
            counts[kind] = len(data.find_entries(pathlib.Path(args.source), kind, False))
    kind = max(counts, key=counts.get)
    print(kind, data.own_task(args, kind).name)' "${places[@]}" --data_dir "$data_dir") || exit 1
  kind=${found%% *} task=${found#* }
  report=$out/report/$task-$budget
  [ "$budget" = smoke ] || tiny_audio='' tiny='' tiny_dirtt=''
  for seed in $seeds; do
    if [ "$kind" = audio ]; then audio "$tiny_audio" "$tiny_audio"; else images "$tiny" "$tiny" "$tiny_dirtt"; fi
  done
elif [ "$budget" = smoke ]; then
  task=demo kind=audio; audio "$tiny_audio" "$tiny_audio"
  dirtt=$tiny_dirtt add wgan --batch_size 4 --n_critic 2 --pretrain_steps 2 --steps 2
  kind=image; images "$tiny" "$tiny" "$tiny_dirtt"; ablation "$tiny"
  add gada --batch_size 8 --instance_norm --net large --pretrain_steps 2 --steps 2 --validate
elif [ "$budget" = short ]; then
  length="--steps 4000"
  task=esc10 kind=audio; for fold in 1 2 3 4 5; do audio; done
  task=mnist-mnistm kind=image fold=''; ablation "$length"
  for seed in 0 1 2; do images "$length" "" "--interval 500 $length"; done
  seed=0
  # shellcheck disable=SC2086
  for task in mnist-usps usps-mnist; do add source $length; add gada $length; add gada --recipe plus; add source --recipe plus; done
else
  for seed in $seeds; do
    task=esc10 kind=audio; for fold in 1 2 3 4 5; do audio; done
    fold=''; for task in tut2018 tau2019 tau2020 tau2022; do audio; done
    kind=image
    for task in mnist-svhn svhn-mnist mnist-mnistm digits-svhn cifar-stl stl-cifar mnist-usps usps-mnist; do images; done
    task=mnist-svhn; ablation
  done
fi
[ "${#names[@]}" -gt 0 ] || die "no job matches --only $only. --list shows them all."

# Running. A folder with no result.json gets not_run.txt, from which report.py takes the reason.

finished() { [ -f "$out/$1/result.json" ]; }
mark() { mkdir -p "$out/$1" && printf '%s\n%s\n' "$2" "$3" >"$out/$1/not_run.txt"; }
reason() { sed 1d "$out/$1/not_run.txt"; }
# shellcheck disable=SC2046  # The scripts save a checkpoint on SIGTERM, so pass it on and wait for them.
stop() { trap '' INT TERM; kill $(jobs -p) 2>/dev/null; wait; exit "$1"; }
guard() { trap 'stop 130' INT; trap 'stop 143' TERM; }

train() {  # folder, heading, command
  local log=$out/$1/log.txt start status why
  finished "$1" && return
  mark "$1" "$2" "unfinished" && touch "$log" || return
  start=$(($(wc -c <"$log") + 1))
  printf 'started   %s (log: %s)\n' "$1" "$log"
  eval "exec $3" >>"$log" 2>&1 </dev/null &
  wait $!; status=$?
  if [ $status = 0 ] && finished "$1"; then rm -f "$out/$1/not_run.txt"; printf 'finished  %s\n' "$1"; return; fi
  why=$(tail -c "+$start" "$log" | tr '\r' '\n' | sed -n 's/^error: //p' | tail -n 1)
  case $why in
    *"could not download"* | *"could not load"* | *"is missing from"*) why="no data: $why" ;;
    "") why="failed: exit status $status. $(tail -c "+$start" "$log" | tr '\r' '\n' | tail -n 1)" ;;
    *) why="failed: $why" ;;
  esac
  mark "$1" "$2" "$why"; printf '%s: %s\n' "$1" "$why" >&2
  [[ $why == "no data"* ]]
}

run_job() {
  train "${names[$1]}" "${headings[$1]}" "${commands[$1]}"; local status=$?
  if [ -z "${refined[$1]}" ]; then return $status; fi
  if finished "${names[$1]}"; then train "${refined[$1]}" "${headings[$1]}" "${refinements[$1]}"; return; fi
  mark "${refined[$1]}" "${headings[$1]}" "$(reason "${names[$1]}")"; return $status
}

worker() {  # its number, then the jobs. mkdir is atomic, so one worker gets each.
  local i devices; guard
  if [[ ${jobs:-1} -gt 1 ]]; then
    cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
    export OMP_NUM_THREADS=$((cores > jobs ? cores / jobs : 1))
    IFS=, read -ra devices <<<"$CUDA_VISIBLE_DEVICES"
    [ "$gpus" -gt 0 ] && export CUDA_VISIBLE_DEVICES=${devices[$1 % gpus]:-$(($1 % gpus))}
  fi
  for i in "${@:2}"; do mkdir "$claims/$i" 2>/dev/null && run_job "$i"; done
}

publish() {
  local i name status=0 folders=() done_=()
  for i in "${!names[@]}"; do
    for name in "${names[i]}" ${refined[i]:+"${refined[i]}"}; do
      folders+=("$out/$name")
      if finished "$name"; then done_+=("$name"); continue; fi
      [ -f "$out/$name/not_run.txt" ] || mark "$name" "${headings[i]}" "not run"
      [[ $(reason "$name") == "no data"* ]] || status=1
    done
  done
  "$python" "$here/report.py" "${folders[@]}" --out "$report" --budget "$budget" || status=1
  if [ "${#done_[@]}" -gt 0 ]; then  # one folder is given twice, so that a lone run too is filed under its task
    "$python" "$here/plot.py" "${folders[@]}" "${folders[0]}" --out "$report" || status=1
  fi
  if [[ -n $results && ${#done_[@]} -gt 0 ]]; then
    for name in "${done_[@]}"; do
      mkdir -p "$here/results/runs/$name" && cp "$out/$name"/{result.json,metrics.jsonl} "$here/results/runs/$name" || status=1
    done
    "$python" "$here/report.py" "$here/results/runs" --out "$here/results" >/dev/null || status=1
    mkdir -p "$here/results/figures" || status=1
    for name in "$report"/*/; do cp -R "${name%/}" "$here/results/figures" || status=1; done
  fi
  printf '%s of %s runs are finished. The report is in %s\n' "${#done_[@]}" "${#folders[@]}" "$report"
  [ $status = 0 ] || die "some runs failed or did not finish, or the report failed. Each run's folder has its log.txt."
}

if [ -n "$job" ]; then guard; run_job "$job"; exit; fi  # one element of a Slurm array
if [ "$mode" = report ]; then publish; exit; fi
if [ "$mode" = list ]; then
  for i in "${!names[@]}"; do printf '%s\n' "${commands[i]}${refinements[i]:+ && ${refinements[i]}}"; done
  exit
fi

first='' rest=''  # audio's source models go first, since the other methods of a seed reuse them
printf 'Plan: budget %s, %s jobs, under %s\n' "$budget" "${#names[@]}" "$out"
for i in "${!names[@]}"; do
  state="to run"
  if finished "${names[i]}" && finished "${refined[i]:-${names[i]}}"; then state=finished
  elif [[ ${headings[i]} == audio* && ${names[i]} == */source*/* ]]; then first="$first $i"
  else rest="$rest $i"; fi
  printf '  %-9s %s\n' "$state" "${names[i]}${refined[i]:+, then DIRT-T}"
done
[[ -z $source && "${names[*]}" =~ (tut|tau)20 ]] && echo "Each DCASE task is a download of 11 to 28 GB. --only chooses among the jobs."
mkdir -p "$out/report" || exit 1

if [ "$mode" = slurm ]; then
  [ "$budget" = paper ] && sbatch=${sbatch---gpus=1}
  printf -v again '%q ' env "PYTHON=$python" "$BASH" "$here/run_all.sh" --budget "$budget" --only "$only" \
    --out "$out" --data_dir "$data_dir" "${places[@]}" ${results:+--results}
  submit() {  # the last flags of run_all.sh, then those of sbatch
    # shellcheck disable=SC2086
    id=$(printf '#!/usr/bin/env bash\nexec %s\n' "$again$1" | command sbatch --parsable --requeue --open-mode=append \
      --chdir="$out/report" ${id:+--dependency=afterany:$id} "${@:2}" $sbatch) || die "sbatch refused the job."
    id=${id%%;*}; printf 'Submitted Slurm job %s: %s\n' "$id" "${*:2}"
  }
  id=''
  for phase in "$first" "$rest"; do
    array=${phase# }
    # shellcheck disable=SC2016  # the job expands it
    [ -z "$phase" ] || submit '--job "$SLURM_ARRAY_TASK_ID"' --job-name=uda --array="${array// /,}${jobs:+%$jobs}"
  done
  submit --report --job-name=uda-report
  exit
fi

claims=$(mktemp -d "${TMPDIR:-/tmp}/run_all.XXXXXX") || exit 1
trap 'rm -rf "$claims"' EXIT; guard
for phase in "$first" "$rest"; do
  # shellcheck disable=SC2086
  for ((k = 0; k < ${jobs:-1}; k++)); do worker "$k" $phase & done
  wait
done
publish
