-- Takes a dispatch out of its session's queue, with a result but no run. See `Ledger.leave`.
-- uses: session records

local result, stored = args.result, read_hash(keys.result)
if stored.token == args.token then return answer {left = true} end  -- A repeated call
if answers(stored, result.position) then return {} end

local session = load_session()
local entry = session.queue[result.dispatch]
local at_work = holds_lease(session, result.dispatch) or owns_unfinished_run(session, result.dispatch)
local another_copy_waits = entry and entry.position ~= result.position
if is_later_format(session.format) or at_work or another_copy_waits then return {} end

-- This write fails if Redis is full, so that refusals can't fill it further.
if not entry and not result.final then redis.call('HSETNX', keys.result, 'format', FORMAT) end
local requested = result.origin ~= '' and result.origin or result.position
local forgotten = requested < session.forgotten and not result.final
store_result(keys.result, result, forgotten and session.tombstone or args.body, RESULT_MS)
leave_queue(session, result.dispatch)
return answer {left = true}
