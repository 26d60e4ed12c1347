-- What is to be told of a run, from its commit until a replica has sent it.
--   :routes   where the open run's requester, and each duplicate of its request, is waiting
--   :outbox   for each notice: `d:<id>` is its data, `b:<id>` the outcome, and `c:<id>` who is sending it until when

local ROUTES, OUTBOX = keys.session .. ':routes', keys.session .. ':outbox'

local function post_notice(id, data, outcome)
  if failed(redis.pcall('HLEN', OUTBOX)) then redis.call('DEL', OUTBOX) end
  redis.call('HSET', OUTBOX, 'd:' .. id, data, 'b:' .. id, outcome)
  expire(OUTBOX, math.max(SESSION_MS, RESULT_MS, HINT_MS))
end

-- The requester is owed this response from now on. The response also becomes its dispatch's result, until the run
-- `ends` with another.
local function owe_response(requester, run_id, body, ends)
  local routes, result = {}, result_key(requester)
  for _, route in pairs(try_to_read_hash(ROUTES)) do routes[#routes + 1] = route end
  table.sort(routes)
  if #routes > 0 then post_notice('owed ' .. run_id, table.concat(routes, '\n'), body) end
  redis.call('DEL', ROUTES)
  if ends then unset('requester') end
  if try_to_read_hash(result).body then
    redis.call('HSET', result, 'body', body, 'hold', 'told', 'at', digits(now))
    if ends then expire(result, RESULT_MS) end
  end
end
