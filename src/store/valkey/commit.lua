-- Applies a replica's writes, logs those that took effect, and returns the log after the replica's cursor.
-- KEYS: meta, log, records, details. ARGV: the cursor, the writer's tag, the most entries to return, then five for each
-- write: an operation, a key, a value, a detail and, for a removal, the pin that is meant.
-- The reply is nil if the cursor is not in the log: the store was emptied, or has lost its tail in a failover.
local KEEP_MS, KEEP_MS_WHEN_FULL, MAX_ENTRIES, OWNER_AT = 30000, 3000, tonumber(ARGV[3]), 18
local entries = redis.call("XRANGE", KEYS[2], ARGV[1], "+", "COUNT", MAX_ENTRIES)
if not entries[1] or entries[1][1] ~= ARGV[1] then
  return nil
end
local is_all = #entries < MAX_ENTRIES
table.remove(entries, 1)

-- Valkey refuses a script's first write when it is out of memory, unless that write frees some, and allows all that
-- follow. So the first finds out, and the second opens the way for removals and for the log.
local is_full = type(redis.pcall("HSETNX", KEYS[1], "format", "1")) == "table"
local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- The caller's own cursor is kept, however old, so that it can catch up.
local oldest = math.min(now - (is_full and KEEP_MS_WHEN_FULL or KEEP_MS), tonumber(ARGV[1]:match("^%d+")))
redis.call("XTRIM", KEYS[2], "MINID", is_full and "=" or "~", string.format("%d", oldest))

-- A release that knows only format 1 skips the fields that have no name.
local logged, refused = { "", ARGV[2] }, {}
local function log(sign, key, value, detail)
  logged[#logged + 1] = sign .. key
  logged[#logged + 1] = value
  if detail ~= "" then
    logged[#logged + 1] = ""
    logged[#logged + 1] = detail
  end
end

local function store(key, value, detail)
  redis.call("HSET", KEYS[3], key, value)
  if detail == "" then
    redis.call("HDEL", KEYS[4], key)
  else
    redis.call("HSET", KEYS[4], key, detail)
  end
end

local function remove(key)
  redis.call("HDEL", KEYS[4], key)
  return redis.call("HDEL", KEYS[3], key) > 0
end

local function started(pin)
  return (struct.unpack(">I8", pin, 2))
end

for at = 4, #ARGV, 5 do
  local operation, key, value, detail, meant = unpack(ARGV, at, at + 4)
  if operation == "pin" or operation == "restore" then
    local stored = redis.call("HGET", KEYS[3], key)
    if stored and started(stored) > started(value) then
      -- The later claim stands, and the loser reads whose that is.
      refused[#refused + 1] = { key, stored, redis.call("HGET", KEYS[4], key) or "" }
    else
      if stored or not is_full then
        store(key, value, detail)
      end
      if operation == "pin" then
        log("+", key, value, detail)
      end
    end
  elseif operation == "unpin" or operation == "end" then
    local stored, owner = redis.call("HGET", KEYS[3], key), meant:sub(OWNER_AT)
    local is_meant = not stored or (stored:sub(OWNER_AT) == owner and started(stored) <= started(meant))
    -- Every replica lets a session expire, and only the first has news.
    if is_meant and remove(key) or operation == "end" then
      log("-", key, owner, detail)
    end
  elseif operation == "delete" then
    remove(key)
    log("-", key, "", "")
  else
    if operation == "set" then
      store(key, value, detail)
    elseif operation == "beat" then
      store(key, value, "")
    end
    log("+", key, value, detail)
  end
end

if #logged > 2 then
  local id = redis.call("XADD", KEYS[2], "*", unpack(logged))
  -- The caller skips its own entry, and needs only to know it.
  if is_all then
    entries[#entries + 1] = { id, { "", ARGV[2] } }
  end
end
return { is_all and 1 or 0, is_full and 1 or 0, refused, entries }
