-- Puts a session in step with the record, under its lease. See `Unrecorded.load`.
-- uses: session unrecorded

local lease, session = check_lease()
if lease ~= 'held' then return LEASE_LOST end
if last_forget(session) ~= args.forgotten then return {} end
local HISTORY, NOTES = keys.session .. ':history', keys.session .. ':notes'

if args.turns > 0 then
  redis.call('DEL', HISTORY)
  for number = 1, args.turns do redis.call('RPUSH', HISTORY, args['turn' .. number]) end
  set('trimmed', args.trimmed)
end
for key, value in pairs(args.notes) do redis.call('HSETNX', NOTES, key, value) end
if next(args.notes) then set('notes', 1) end
for dispatch, run in pairs(args.lasting) do redis.call('HSET', RECORDED, dispatch, run) end
redis.call('HSET', RECORDED, '', 1)
for _, key in ipairs {HISTORY, NOTES, RECORDED} do expire(key, lifetime(session.keep)) end
return answer {loaded = true}
