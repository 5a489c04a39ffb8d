# Makes the calling case's .lua file the cluster's job_submit.lua. $HOME is the folder of slurm.conf.
cp "${BASH_SOURCE[1]%.sh}.lua" "$HOME/job_submit.lua"
cp "${BASH_SOURCE[1]%/*}/site_tables.lua" "$HOME"
grep -q ^JobSubmitPlugins "$HOME/slurm.conf" || echo JobSubmitPlugins=lua >>"$HOME/slurm.conf"
scontrol reconfigure >&2 || give_up "scontrol reconfigure"

# try 'KEY...' [as USER] SBATCH_ARGS...: show a submission, and these keys of the job, which waits.
try() {
    local keys=$1 user=root id
    [[ $2 != as ]] || { user=$3; shift 2; }
    show as "$user" sbatch --parsable --begin=now+1day "${@:2}" | tee shown
    id=$(grep -x '[0-9]*' shown) || return 0
    [[ -z $keys ]] || fields job "$id" $keys
}
