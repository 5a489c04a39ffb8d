-- Charges each job to an account that a file allows, and notes where the job came from.

package.path = debug.getinfo(1, "S").source:match("^@(.*/)") .. "?.lua;" .. package.path
local site = require("site_tables")

local function is_blocked(job)
  local file = io.open(job.work_dir .. "/blocked")
  if not file then return false end
  local names = file:read("*a")
  file:close()
  return names:find(job.account, 1, true) ~= nil
end

local function primary_group(name)
  local command = io.popen("id -gn " .. name)
  local group = command:read("*l")
  command:close()
  return group
end

function slurm_job_submit(job, partitions, uid)
  if job.account == nil then
    job.account = job.default_account
    slurm.log_user("charging %s", job.account)
  end
  if is_blocked(job) then
    slurm.log_user("the account %s is blocked", job.account)
    return slurm.ESLURM_INVALID_ACCOUNT
  end
  job.qos = job.qos or site.qos_of_account[job.account] or "normal"
  job.wckey = job.wckey or "auto"
  job.admin_comment = string.format("%s/%d/%s", job.user_name, job.user_id, primary_group(job.user_name))
  if job.argc > 0 then
    job.licenses = job.licenses or site.licence_of_program[job.argv[0]:match("[^/]*$")] or ""
    slurm.log_user("%d words, the last is %s", job.argc, job.argv[job.argc - 1]:match("[^/]*$"))
  end
  if job.mail_type ~= 0 and job.mail_user == nil then
    job.mail_user = job.user_name .. "@lab.example"
  end
  if job.dependency ~= nil then job.requeue = 0 end
  if job.comment == "course" and job.reservation == nil then job.reservation = "course" end
  if job.script ~= nil and job.script:find("rm %-rf /") then return 1 end
  if job.environment.PROJECT ~= nil then
    job.comment = job.environment.PROJECT
    job.environment.PROJECT = "checked-" .. job.environment.PROJECT
    job.environment.ADDED = "yes"
  end
  if job.network ~= nil then slurm.log_user("network %s", job.network) end
  if job.name == "urgent" then job.nice = slurm.NICE_OFFSET - 5 end
  if job.name == "review" then job.priority = 0 end
end

function slurm_job_modify(job, record, partitions, uid)
  if job.priority == slurm.INFINITE and record.name == "review" and uid ~= 0 then
    slurm.log_user("only an administrator releases the job of %s", job.user_name)
    return slurm.ESLURM_ACCESS_DENIED
  end
  if job.account ~= nil then job.comment = record.account .. ">" .. job.account .. "/" .. job.user_name end
end
