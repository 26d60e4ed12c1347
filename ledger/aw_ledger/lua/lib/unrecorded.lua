-- What a session owes the record, which is the SQL database, and what it has from there.
--   :unrecorded   for each run that has been committed since it was last recorded: "time position bytes dispatch".
--                 That is the commit's time, the run's position, its journal's length, and any lasting dispatch
--   :recorded     the run of each lasting dispatch: one whose duplicates must run nothing even once its result has
--                 expired. The field '' says that the session is in step: its history has all that the record has

local UNRECORDED, RECORDED = keys.session .. ':unrecorded', keys.session .. ':recorded'

local function is_in_step()
  return redis.pcall('HGET', RECORDED, '') == '1'
end

local function last_forget(session)
  local lasting = redis.call('GET', keys.session .. ':forgotten') or ''
  return lasting > (session.forgotten or '') and lasting or session.forgotten or ''
end
