-- Adds a batch of usage, unless it has been added before. See `UsageBook.add`.
--   :<day>             a hash from "<amount's name> <tenant, agent and model in JSON>" to the amount
--   :<day>:cost        each tenant's sum
--   :writer:<writer>   the number of that writer's last batch

local DAY_MS, last_batch = 86400000, keys.usage .. ':writer:' .. args.writer
if (tonumber(redis.call('GET', last_batch)) or 0) >= args.number then return {} end
allow_when_full()
redis.call('SET', last_batch, digits(args.number), 'PX', digits(7 * DAY_MS))
for _, row in ipairs(args.rows) do
  local key = keys.usage .. ':' .. row.day
  for name, amount in pairs(row.amounts) do redis.call('HINCRBYFLOAT', key, name .. ' ' .. row.account, amount) end
  expire(key, args.days * DAY_MS)
  if row.amounts.cost_usd then
    redis.call('HINCRBYFLOAT', key .. ':cost', row.tenant, row.amounts.cost_usd)
    expire(key .. ':cost', 2 * DAY_MS)
  end
end
return {}
