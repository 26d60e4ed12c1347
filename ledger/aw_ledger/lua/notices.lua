-- What is to be told of a run, from its commit until a replica has sent it.
--   :routes  where the open run's requester, and each duplicate of that request, is waiting
--   :outbox  for each notice, `d:<id>` is its data, `b:<id>` the outcome, and `c:<id>` who is sending it until when

local ROUTES, OUTBOX = KEYS[1] .. ':routes', KEYS[1] .. ':outbox'

local function post(id, data, body)
  if failed(redis.pcall('HLEN', OUTBOX)) then redis.call('DEL', OUTBOX) end
  redis.call('HSET', OUTBOX, 'd:' .. id, data, 'b:' .. id, body)
  redis.call('PEXPIRE', OUTBOX, string.format('%d', math.max(SESSION_LIFE, RESULT_LIFE, HINT_LIFE)))
end

-- The requester's one response is owed from now on, and is its dispatch's result until the run `ends` with another.
local function tell(requester, run_id, body, ends)
  local routes, result_key = hash_part(ROUTES, 2), KEYS[1] .. ':result:' .. requester
  if #routes > 0 then
    table.sort(routes)
    post('owed ' .. run_id, table.concat(routes, '\n'), body)
  end
  redis.call('DEL', ROUTES)
  if ends then redis.call('HDEL', KEYS[1], 'requester') end
  if type(redis.pcall('HGET', result_key, 'body')) == 'string' then
    redis.call('HSET', result_key, 'body', body, 'hold', 'told', 'at', string.format('%d', now))
    if ends then redis.call('PEXPIRE', result_key, RESULT_LIFE) end
  end
end

