-- A dead letter outlasts its dispatch's result. So a key of the letter's own has the position of the final result,
-- and is empty while there has been none. `store_result` keeps it up to date. See `Letters.watch`.

local result = read_hash(keys.result)
local ended_at = result.final == '1' and result.position or redis.call('GET', keys.letter) or ''
redis.call('SET', keys.letter, ended_at, 'PX', digits(RETRY_MS))
return {}
