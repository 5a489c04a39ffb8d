-- A module that lua-accounts.lua requires.
return {
  qos_of_account = { chemistry = "bulk" },
  licence_of_program = { ["solve.sh"] = "solver:2" },
}
