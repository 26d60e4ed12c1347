-- KEYS[1] starts each key.
--   :<day>            "<amount> <tenant, agent and model in JSON>", for each amount that isn't 0
--   :<day>:cost       each tenant's sum
--   :writer:<writer>  the number of its last batch
local base, writer, number, life, rows = KEYS[1], ARGV[1], ARGV[2], ARGV[3], cjson.decode(ARGV[4])

local last = base .. ':writer:' .. writer
if (tonumber(redis.call('GET', last)) or 0) >= tonumber(number) then return 0 end
allow_when_full()
redis.call('SET', last, number, 'EX', 7 * 86400)
for _, row in ipairs(rows) do
  local day, tenant, account, amounts = unpack(row)
  local key = base .. ':' .. day
  for name, amount in pairs(amounts) do redis.call('HINCRBYFLOAT', key, name .. ' ' .. account, amount) end
  redis.call('EXPIRE', key, life)
  if amounts.cost_usd then
    redis.call('HINCRBYFLOAT', key .. ':cost', tenant, amounts.cost_usd)
    redis.call('EXPIRE', key .. ':cost', 2 * 86400)
  end
end
return 1
