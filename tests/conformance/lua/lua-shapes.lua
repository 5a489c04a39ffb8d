-- Prints the size that a job asks for. The job's name then chooses a rule that changes the size.

local unset = {
  min_nodes = slurm.NO_VAL, max_nodes = slurm.NO_VAL, num_tasks = slurm.NO_VAL, min_cpus = slurm.NO_VAL,
  max_cpus = slurm.NO_VAL, req_switch = slurm.NO_VAL, cpus_per_task = slurm.NO_VAL16,
  ntasks_per_node = slurm.NO_VAL16, ntasks_per_socket = slurm.NO_VAL16, pn_min_cpus = slurm.NO_VAL16,
  threads_per_core = slurm.NO_VAL16, shared = slurm.NO_VAL16, requeue = slurm.NO_VAL16,
  pn_min_memory = slurm.NO_VAL64,
}

local function describe(job)
  local parts = {}
  for name, none in pairs(unset) do
    if job[name] ~= none then parts[#parts + 1] = name .. "=" .. job[name] end
  end
  for _, name in ipairs { "min_mem_per_cpu", "min_mem_per_node", "tres_per_task" } do
    if job[name] ~= nil then parts[#parts + 1] = name .. "=" .. job[name] end
  end
  table.sort(parts)
  return table.concat(parts, " ")
end

local rules = {}

function rules.whole(job)
  job.shared = 0
  job.min_nodes, job.max_nodes, job.min_cpus = 2, 2, 2
  job.req_switch = 1
end

function rules.packed(job)
  job.ntasks_per_node, job.cpus_per_task, job.threads_per_core = 4, 2, 1
  job.num_tasks = job.min_nodes * job.ntasks_per_node
  job.min_cpus = job.num_tasks * job.cpus_per_task
  job.pn_min_cpus = job.ntasks_per_node * job.cpus_per_task
end

function rules.memory(job)
  if job.min_mem_per_cpu ~= nil then
    job.pn_min_memory = job.min_mem_per_cpu * 3
  else
    job.min_mem_per_cpu = 250
  end
end

function rules.cores(job) job.min_cpus = 6 end
function rules.single(job) job.num_tasks = 1 end
function rules.narrow(job) job.max_nodes = 1 end
function rules.unlimited(job) job.max_nodes = slurm.NO_VAL end

function slurm_job_submit(job)
  if rules[job.name] then rules[job.name](job) end
  slurm.log_user("%s", describe(job))
  return slurm.SUCCESS
end

function slurm_job_modify(job, record)
  slurm.log_user("%s, was %d nodes and %d minutes", describe(job), record.min_nodes, record.time_limit)
  if job.min_mem_per_node ~= nil then job.min_mem_per_node = job.min_mem_per_node + 24 end
  return slurm.SUCCESS
end
