-- Remembers each session's owner in the proxy, so that most of its requests need not ask the coordinator.
-- Each worker has a table of its own. cache.rs writes a service's rules into the header x-dk-service.
local find, sub, match = string.find, string.sub, string.match

local GENERATION_ENTRIES, GENERATION_BYTES, ENTRY_BYTES, LONGEST_KEY, MAX_RULES = 30000, 4194304, 160, 8192, 4096
local MAX_MISSED_BYTES, TIMEOUT_MS = 262144, 3000

-- An entry is an array: the owner, until when the entry is trusted, the scopes of its cookies, and its lease.
local OWNER, TRUSTED_UNTIL, SCOPES, LEASE = 1, 2, 3, 4

-- Two generations bound the number of entries and the bytes of their keys. What was neither granted again nor routed by
-- its lease in one is dropped with the next.
local young, old, entries, bytes = {}, {}, 0, 0

-- Each request leaves garbage. While the heap is small, letting it grow fourfold between collections saves CPU.
local SMALL_BYTES = 1048576
collectgarbage("setpause", 400)
collectgarbage("setstepmul", 400)

local function remember(key, entry)
  if not young[key] then
    entries, bytes = entries + 1, bytes + #key
    if bytes + entries * ENTRY_BYTES > SMALL_BYTES then
      collectgarbage("setpause", 200)
    end
    if entries > GENERATION_ENTRIES or bytes > GENERATION_BYTES then
      young, old, entries, bytes = {}, young, 1, #key
    end
  end
  young[key] = entry
end

local function forget(key)
  young[key], old[key] = nil, nil
end

-- What a response needs to know of its request. Access logs and tracers can read a request's metadata, so that holds
-- only a number. A request that is cancelled leaves its note behind, until two more generations have filled up.
local notes, old_notes, note_bytes, last_number = {}, {}, 0, 0

local function keep_note(note)
  note_bytes = note_bytes + note.bytes
  if note_bytes > 4 * GENERATION_BYTES then
    notes, old_notes, note_bytes = {}, notes, note.bytes
  end
  last_number = last_number + 1
  notes[last_number] = note
  return last_number
end

local function take_note(number)
  local note = notes[number]
  if note then
    notes[number], note_bytes = nil, note_bytes - note.bytes
    return note
  end
  note, old_notes[number] = old_notes[number], nil
  return note
end

-- Rules by header.
local rules, rule_count, count = {}, 0, 0

local function byte_of(digits)
  return string.char(tonumber(digits, 16))
end

local function learn(header)
  if rule_count >= MAX_RULES then
    rules, rule_count, young, old, entries, bytes = {}, 0, {}, {}, 0, 0
  end
  local text, fields = match(header, "^[^|]*|[^|]*|[^|]*|[^|]*|[^|]*|([^|]+)|(.*);$")
  count, rule_count = count + 1, rule_count + 1
  local rule = text and { header = header, parts = {}, asks = {}, skips = {}, watch = {}, ends = {} }
  rules[header] = rule or false
  if not rule then
    return false
  end
  rule.prefix = tostring(count)
  rule.fields = { ":status", "content-type", "drainkeeper-session" }
  for field in string.gmatch(fields, "[^,]+") do
    rule.fields[#rule.fields + 1] = field
    rule.reads_path = rule.reads_path or field == ":path"
    rule.reads_host = rule.reads_host or field == ":authority"
  end
  for kind, first, second in string.gmatch(text, "(%a+):([^:,]*):([^,]*)") do
    first, second = string.gsub(first, "%%(%x%x)", byte_of), string.gsub(second, "%%(%x%x)", byte_of)
    if kind == "ask" then
      rule.asks[#rule.asks + 1] = { first, second }
    elseif kind == "skip" then
      rule.skips[#rule.skips + 1] = { first, second }
    elseif kind == "status" then
      rule.ends[first] = true
    elseif kind == "watch" then
      rule.watch[#rule.watch + 1] = { first, second }
    else
      rule.parts[#rule.parts + 1] = { kind, first, "\n" .. second .. ": " }
    end
  end
  return rule
end

-- Every `needle` in `text`, each up to the next `stop`, as lines of a key.
local function pairs_in(text, needle, stop, label)
  local lines, at = "", find(text, needle, 1, true)
  while at do
    local after = find(text, stop, at, true) or #text + 1
    -- Not the end of a longer name.
    if at == 1 or find(sub(text, at - 1, at - 1), "[%s;,?&]") then
      lines = lines .. label .. sub(text, at, after - 1)
    else
      after = at + 1
    end
    at = find(text, needle, after, true)
  end
  return lines
end

-- All of a request that could hold an id, as header lines. Requests with one key are of one session.
local function key_of(rule, headers, path, handle)
  local key, parts = "", rule.parts
  for index = 1, #parts do
    local part = parts[index]
    local kind = part[1]
    if kind == "header" then
      local value = headers:get(part[2])
      key = value and key .. part[3] .. value or key
    elseif kind == "cookie" then
      key = key .. pairs_in(headers:get("cookie") or "", part[2], ";", part[3])
    elseif kind == "query" then
      key = key .. pairs_in(path, part[2], "&", part[3])
    elseif kind == "source" then
      local address = handle and match(handle:streamInfo():downstreamRemoteAddress(), "^%[?(.-)%]?:%d+$")
      key = address and key .. part[3] .. address or key
    elseif find(path, ";", 1, true) or find(path, "//", 1, true) then
      -- The coordinator reads such a path with more care than a pattern can.
      return nil
    elseif kind == "path" then
      local start = match(match(path, "^[^?]*") .. "/", part[2])
      key = start and key .. part[3] .. start or key
    end
  end
  return key ~= "" and #key <= LONGEST_KEY and rule.prefix .. key or nil
end

local function is_among(patterns, method, path)
  for index = 1, #patterns do
    local pattern = patterns[index]
    if (pattern[1] == method or pattern[1] == "") and find(path, pattern[2], 1, true) then
      return true
    end
  end
  return false
end

-- The coordinator has to follow a stream to its end, and to see a request that may end or mint a session.
local function must_ask(rule, headers, method, path)
  if method == "OPTIONS" or is_among(rule.asks, method, path) then
    return true
  end
  local accept, kind = headers:get("accept"), method == "POST" and headers:get("content-type")
  return accept and find(accept, "event-stream", 1, true) or kind and find(kind, "grpc", 1, true)
    or headers:get("upgrade")
end

local function values(headers, field)
  local all = {}
  for index = 1, headers:getNumValues(field) do
    all[index] = headers:getAtIndex(field, index - 1)
  end
  return all
end

-- The name, domain, path and partition by which a browser keeps a cookie.
local function scope_of(set_cookie)
  local attributes = string.lower(set_cookie)
  return "\n" .. match(set_cookie, "^[^=]*") .. ";" .. (match(attributes, ";%s*domain%s*=([^;]*)") or "") .. ";"
    .. (match(set_cookie, ";%s*[Pp][Aa][Tt][Hh]%s*=([^;]*)") or "")
    .. (find(attributes, ";%s*partitioned") and ";p\n" or ";\n")
end

-- The scopes in which the coordinator has seen the request's cookies set.
local function known_scopes(note, headers)
  local scopes = note.entry and note.entry[SCOPES] or ""
  for _, value in ipairs(values(headers, "set-cookie")) do
    if #scopes < ENTRY_BYTES and find(note.key, match(value, "^[^;]*"), 1, true)
      and not find(scopes, scope_of(value), 1, true) then
      scopes = scopes .. scope_of(value)
    end
  end
  return scopes
end

-- Whether a field of the response does no more than repeat an id that the request had.
local function repeats(note, field, needle, value)
  local key = note.key
  if needle == "" then
    return find(key .. "\n", "\n" .. field .. ": " .. value .. "\n", 1, true)
  end
  if not find(value, needle, 1, true) then
    return true
  end
  local attributes = string.lower(value)
  local dated = find(attributes, "max%-age") or find(attributes, "expires")
  local lasts = not dated or find(attributes, "max%-age=[1-9]")
  return lasts and find(key .. "\n", "\ncookie: " .. match(value, "^[^;]*") .. "\n", 1, true)
    and note.entry and find(note.entry[SCOPES] or "", scope_of(value), 1, true)
end

local function has_news(note, headers)
  local watches = note.rule.watch
  for index = 1, #watches do
    local field, needle = watches[index][1], watches[index][2]
    if headers:get(field) then
      for _, value in ipairs(values(headers, field)) do
        if not repeats(note, field, needle, value) then
          return true
        end
      end
    end
  end
  return headers:get("drainkeeper-session")
end

-- The key that the client's next request will have, if the response hands it a header or a cookie.
local function minted_key(rule, headers)
  local cookies = {}
  for index, value in ipairs(values(headers, "set-cookie")) do
    cookies[index] = match(value, "^[^;]*")
  end
  local function get(_, field)
    return field == "cookie" and table.concat(cookies, ";") or headers:get(field)
  end
  return key_of(rule, { get = get }, "/")
end

-- An exchange as the coordinator reads it: the request's header lines, an empty line, and the response's.
local function describe(note, owner, headers)
  local rule = note.rule
  local request = ":method: " .. note.method .. "\n:path: " .. note.path .. sub(note.key, #rule.prefix + 1)
  local lines = {
    "x-dk-service: " .. rule.header, "x-dk-owner: " .. owner, ":authority: " .. (note.host or ""), request, "",
  }
  for _, field in ipairs(rule.fields) do
    for _, value in ipairs(values(headers, field)) do
      lines[#lines + 1] = field .. ": " .. value
    end
  end
  return table.concat(lines, "\n")
end

local function post(handle, path, body, timeout_ms)
  return handle:httpCall("drainkeeper", {
    [":method"] = "POST",
    [":path"] = path,
    [":authority"] = "drainkeeper",
    ["x-envoy-retry-on"] = "connect-failure,refused-stream,reset",
    ["x-envoy-max-retries"] = "3",
  }, body, timeout_ms or TIMEOUT_MS)
end

-- The exchanges that were routed with no answer from the coordinator, which hears of them at the next contact.
local missed, missed_keys, missed_bytes = {}, {}, 0

local function keep_missed(text)
  missed[#missed + 1], missed_bytes = text, missed_bytes + #text
end

-- Once the list is full, it takes only the name of each service that it had no room for.
local function note_missed(note, owner, headers)
  local rule = note.rule
  if missed_bytes < MAX_MISSED_BYTES then
    if note.key ~= rule.prefix and not missed_keys[note.key] or has_news(note, headers) then
      missed_keys[note.key] = true
      keep_missed(describe(note, owner, headers))
    end
  elseif not missed_keys[rule.header] then
    missed_keys[rule.header] = true
    keep_missed("x-dk-service: " .. rule.header .. "\n\n:status: 0")
  end
end

local function hand_over_missed(handle)
  local body = table.concat(missed, "\n\n")
  missed, missed_keys, missed_bytes = {}, {}, 0
  local status = post(handle, "/proxy/v1/missed", body)[":status"]
  local may_pass_later = status >= "500" or status == "408" or status == "429"
  if may_pass_later and missed_bytes + #body < 4 * MAX_MISSED_BYTES then
    keep_missed(body)
  end
end

local function check_in(handle, now)
  local void_sessions = leases.check_in(post, handle, now)
  for _, generation in ipairs(void_sessions and next(void_sessions) and { young, old } or {}) do
    for _, entry in pairs(generation) do
      if entry[LEASE] and void_sessions[leases.session_of(entry[LEASE])] then
        entry[LEASE] = nil
      end
    end
  end
  if void_sessions and missed[1] then
    hand_over_missed(handle)
  end
end

function envoy_on_request(handle)
  local headers = handle:headers()
  local header = headers:get("x-dk-service")
  local rule = rules[header]
  if rule == nil and header then
    rule = learn(header)
  end
  if not rule then
    return
  end
  local method, path = headers:get(":method"), rule.reads_path and headers:get(":path") or "/"
  -- No key stands for a request whose id may be in its body.
  local key = not is_among(rule.skips, method, path) and key_of(rule, headers, path, handle) or nil
  local entry, is_hit = key and (young[key] or old[key]), false
  if entry and not must_ask(rule, headers, method, path) then
    local now = handle:timestamp()
    is_hit = entry[TRUSTED_UNTIL] > now
    if not is_hit and entry[LEASE] and leases.needs_check_in(entry[LEASE], now) then
      check_in(handle, now)
      headers, now, entry = handle:headers(), handle:timestamp(), young[key] or old[key]
    end
    if not is_hit and entry and entry[LEASE] and leases.use(entry[LEASE], now) then
      is_hit = true
      remember(key, entry)
    end
  end
  if entry then
    -- A stale entry stands unless the coordinator answers.
    headers:add("x-dk-owner", entry[OWNER])
    headers:replace("x-envoy-max-retries", "0")
  end
  if is_hit then
    headers:remove("x-dk-service")
  end
  key = key or rule.prefix
  local note = {
    rule = rule, key = key, entry = entry, is_hit = is_hit, method = method, path = path,
    host = rule.reads_host and headers:get(":authority"), bytes = #key + #path + 2 * ENTRY_BYTES,
  }
  handle:streamInfo():dynamicMetadata():set("drainkeeper", "cache", keep_note(note))
end

function envoy_on_response(handle)
  local noted = (note_bytes > 0 or next(old_notes)) and handle:streamInfo():dynamicMetadata():get("drainkeeper")
  local note = noted and take_note(noted.cache)
  if not note then
    return
  end
  local headers, rule, key = handle:headers(), note.rule, note.key
  -- The coordinator's grant, or else the pod that answered if that is not the one that we named.
  local said, status = headers:get("x-dk-owner"), headers:get(":status")
  local grant, moved = said and match(said, ".* .*"), said and match(said, "^%S*$")
  local owner = moved or note.entry and note.entry[OWNER] or ""
  local failed = status >= "502" and status <= "504"
  if note.is_hit then
    if not moved and not rule.ends[status] and not has_news(note, headers) then
      return failed and forget(key)
    end
    -- The coordinator sees the exchange before the client can act on the response.
    grant = post(handle, "/proxy/v1/tell", describe(note, owner, headers))["x-dk-owner"]
    headers = handle:headers()
  end

  local millis, minted, scopes, lease
  if grant then
    millis, lease, owner = match(grant, "^(%S+) (%S+) (%S*)$")
    millis, minted, scopes = tonumber(millis), lease == "+", known_scopes(note, headers)
  elseif status < "400" and owner ~= "" then
    -- No coordinator answers, so the pod that did is the best guess.
    millis, minted = 0, true
    note_missed(note, owner, headers)
  elseif not failed and not moved then
    return
  end
  if millis and key ~= rule.prefix then
    local now = millis > 0 and handle:timestamp()
    remember(key, { owner, now and now + millis or 0, scopes, now and leases.accept(lease, now) })
  else
    forget(key)
  end
  local next_key = minted and minted_key(rule, headers)
  if next_key and next_key ~= key then
    remember(next_key, { owner, 0 })
  end
  if grant and missed[1] then
    hand_over_missed(handle)
  end
end
