-- Finds the position of the copy of a cancel or forget that asked first. See `Ledger.first_copy`.

allow_when_full()
if redis.call('HGET', keys.result, 'final') == '1' then return {} end
if redis.call('HSETNX', keys.result, 'first', args.position) == 1 then expire(keys.result, RESULT_MS) end
return answer {position = redis.call('HGET', keys.result, 'first')}
