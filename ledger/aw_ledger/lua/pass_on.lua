-- Notes when a message was first left to another replica. See `Ledger.pass_on`.

allow_when_full()
local first = tonumber(redis.pcall('GET', keys.passed)) or now
redis.call('SET', keys.passed, digits(first), 'PX', digits(2 * MAX_PASSED_MS))
return answer {microseconds = now - first}
