-- A dead letter outlasts its dispatch's result. So a key of the letter's own has the position of the final result,
-- and is empty while there has been none. `store_result` keeps it up to date.
local result_key, letter_key = unpack(KEYS)

local final, position = unpack(redis.call('HMGET', result_key, 'final', 'position'))
if ARGV[1] == 'watch' then
  redis.call('SET', letter_key, final == '1' and position or redis.call('GET', letter_key) or '', 'PX', RETRY_SECONDS * 1000)
elseif position == ARGV[2] then
  redis.call('HSET', result_key, 'final', '0')
end
return 0
