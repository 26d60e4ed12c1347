-- KEYS[1] starts each key.
--   :<day>            "<amount> <tenant, agent and model in JSON>", for each amount that isn't 0
--   :<day>:cost       each tenant's sum
--   :writer:<writer>  the number of its last batch
local base, writer, number, life, rows = KEYS[1], ARGV[1], ARGV[2], ARGV[3], cjson.decode(ARGV[4])

local last = base .. ':writer:' .. writer
if (tonumber(redis.call('GET', last)) or 0) >= tonumber(number) then return 0 end
allow_when_full()
redis.call('SET', last, number, 'PX', 7 * 86400000)
for _, row in ipairs(rows) do
  local day, tenant, account, amounts = unpack(row)
  local key = base .. ':' .. day
  for name, amount in pairs(amounts) do redis.call('HINCRBYFLOAT', key, name .. ' ' .. account, amount) end
  redis.call('PEXPIRE', key, life * 1000)
  if amounts.cost_usd then
    redis.call('HINCRBYFLOAT', key .. ':cost', tenant, amounts.cost_usd)
    redis.call('PEXPIRE', key .. ':cost', 2 * 86400 * 1000)
  end
end
return 1
