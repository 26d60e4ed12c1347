-- Reads what a session owes the record. See `Unrecorded.snapshot`.
-- uses: session unrecorded

local session, in_step = load_session(), is_in_step()
if is_later_format(session.format) then return LATER_FORMAT end
local JOURNALS, owed = keys.session .. ':journal:', read_hash(UNRECORDED)

-- A session that isn't in step may have runs from before there was a record.
local function add_unlisted_runs()
  for _, key in ipairs(redis.call('ZRANGE', keys.session .. ':records', 0, -1)) do
    local id = string.match(key, '}:journal:(.*)')
    if id and not owed[id] then owed[id] = '' end
  end
  if session.park and not owed[session.run] then owed[session.run] = '' end
  -- A forget that waits for the run's holder has yet to erase it.
  if run_precedes(session, session.forgotten) and owed[session.run] == '' then owed[session.run] = nil end
end

if not in_step then add_unlisted_runs() end
local runs, size = {}, 0
for id, mark in pairs(owed) do
  if in_step and size > MAX_SNAPSHOT then break end
  local journal = redis.pcall('GET', JOURNALS .. id)
  journal = not failed(journal) and journal or ''
  runs[#runs + 1], size = {id, mark, journal}, size + #journal
end
return answer {
  at = now, forgotten = last_forget(session), in_step = in_step, runs = runs,
  history = in_step and {} or redis.call('LRANGE', keys.session .. ':history', 0, -1),
  notes = session.notes and redis.call('HGETALL', keys.session .. ':notes') or {},
}
