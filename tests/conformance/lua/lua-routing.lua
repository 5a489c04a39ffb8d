-- Chooses a job's partition from what it asks for, and refuses what no partition can run.

local function gpus_in(text)
  return tonumber(text and text:match("gres/gpu.-[:=](%d+)$")) or 0
end

local function wants_gpus(job)
  for _, field in ipairs { "gres", "tres_per_node", "tres_per_job", "tres_per_task", "tres_per_socket" } do
    if gpus_in(job[field]) > 0 then return field, gpus_in(job[field]) end
  end
end

local function default_partition(partitions)
  for _, partition in pairs(partitions) do
    if partition.flag_default ~= 0 then return partition.name end
  end
end

function slurm_job_submit(job, partitions, uid)
  local field, gpus = wants_gpus(job)
  if field and gpus > 4 then
    slurm.log_user("%s asks for %d GPUs.\nNo job may have more than 4.", field, gpus)
    return slurm.ESLURM_INVALID_GRES
  end
  if job.partition == nil then
    if field then
      job.partition = "gpu"
    elseif job.script == nil then
      job.partition = "debug"
    else
      job.partition = default_partition(partitions)
    end
    slurm.log_user("%s goes to %s", job.name, job.partition)
  end
  local partition = partitions[job.partition]
  if partition == nil then
    slurm.log_user("%s has no partition %s", job.user_name, job.partition)
    return slurm.ESLURM_INVALID_PARTITION_NAME
  end
  if job.time_limit == slurm.NO_VAL then
    job.time_limit = math.min(partition.max_time / 4, 90)
  elseif job.time_limit > partition.max_time then
    slurm.log_user("%s allows %d minutes", partition.name, partition.max_time)
    return slurm.ESLURM_INVALID_TIME_LIMIT
  end
  if job.partition == "gpu" then
    job.features = job.features and job.features .. "&epyc128" or "epyc128"
    if not field then job.gres = "gpu:1" end
  end
  if job.req_nodes ~= nil and job.exc_nodes ~= nil then
    slurm.log_user("choose between %s and not %s", job.req_nodes, job.exc_nodes)
    return slurm.ERROR
  end
  slurm.log_info("uid %u: %s in %s", uid, job.name, job.partition)
  return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, uid)
  if job.partition ~= nil and uid ~= 0 then
    slurm.log_user("job %d stays in %s", record.job_id, record.partition)
    return slurm.ESLURM_ACCESS_DENIED
  end
  local most = partitions[record.partition].max_time
  if job.time_limit ~= slurm.NO_VAL and job.time_limit > most then
    slurm.log_user("cut from %d to %d minutes", job.time_limit, most)
    job.time_limit = most
  end
  return slurm.SUCCESS
end
