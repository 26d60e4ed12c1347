-- Reads an attachment, and renews its lifetime. See `Ledger.attachment`.
-- uses: session records

allow_when_full()
keep_record(keys.attachment, lifetime(redis.call('HGET', keys.session, 'keep')))
return answer {data = redis.call('HGET', keys.attachment, 'body')}
