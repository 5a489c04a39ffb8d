-- Runs before the site's script. It completes the table `slurm`, finds the committed modules, and
-- restores what scripts for Lua 5.1 use.
local load_module = ...

-- Lua 5.1 drops the fraction of a number for `%d`, where later versions raise an error.
local strict_format = string.format
function string.format(form, ...)
  local values, at = table.pack(...), 0
  for conversion in tostring(form):gmatch("%%[-+ #%d.]*(.)") do
    if conversion ~= "%" then
      at = at + 1
      if math.type(values[at]) == "float" and conversion:find("[cdiouxX]") then
        values[at] = math.tointeger((math.modf(values[at]))) or values[at]
      end
    end
  end
  return strict_format(form, table.unpack(values, 1, values.n))
end
unpack, loadstring, string.gfind, math.mod = table.unpack, load, string.gmatch, math.fmod
function table.getn(list) return #list end

local format, log, user_msg = string.format, slurm.log, slurm.user_msg
for level, name in ipairs { "info", "verbose", "debug", "debug2", "debug3", "debug4" } do
  slurm["log_" .. name] = function(...) log(level - 1, format(...)) end
end
function slurm.error(text) log(0, "error: " .. text) end
function slurm.log_error(...) slurm.error(format(...)) end
function slurm.log_user(...) user_msg(format(...)) end

setmetatable(slurm, {
  __index = function(_, name)
    if name == "jobs" or name == "reservations" then
      error("slurm." .. name .. " is not supported", 2)
    end
    -- A script that returned nil for an error which Muster does not know would admit the job.
    return tostring(name):find("^ESLURM_") and slurm.ERROR or nil
  end,
})

table.insert(package.searchers, 2, load_module)
