# The sample application of docs/tutorial.md. It keeps each session in a file on its own pod, so no other pod knows it.
apiVersion: v1
kind: Namespace
metadata:
  name: tutorial
  labels: { istio-injection: enabled }
---
apiVersion: v1
kind: ConfigMap
metadata: { name: scripts, namespace: tutorial }
data:
  # The server's only page, at /cgi-bin/chat/ACTION.
  chat: |
    #!/bin/sh
    reply() { printf 'Content-Type: text/plain\r\n%b\r\n%s says: %s\n' "$2" "$(hostname)" "$1"; exit; }
    id=$(echo "$HTTP_COOKIE" | sed -n 's/^SID=\([0-9a-f-]*\)$/\1/p')
    if [ "$PATH_INFO" = /login ]; then
      id=$(cat /proc/sys/kernel/random/uuid)
      touch "/tmp/$id"
      reply "welcome" "Set-Cookie: SID=$id; Path=/\r\n"
    fi
    [ -f "/tmp/$id" ] || reply "who are you?"
    if [ "$PATH_INFO" = /logout ]; then
      rm "/tmp/$id"
      reply "goodbye"
    fi
    echo >>"/tmp/$id"
    reply "this is your message number $(wc -l <"/tmp/$id")"
  # A browser with one cookie jar for each user: user NAME login|say|logout.
  user: |
    #!/bin/sh
    jar=/tmp/$1
    [ "$2" = login ] && : >"$jar"
    wget -q -S -O - --header "Cookie: $(cat "$jar")" "http://chat/cgi-bin/chat/$2" 2>"$jar.headers" ||
      { cat "$jar.headers" >&2; exit 1; }
    sed -n 's/^ *[Ss]et-[Cc]ookie: \([^;]*\).*/\1/p' "$jar.headers" >>"$jar"
---
apiVersion: v1
kind: Service
metadata: { name: chat, namespace: tutorial }
spec:
  selector: { app: chat }
  ports: [{ name: http, port: 80, targetPort: 8080 }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: chat, namespace: tutorial }
spec:
  selector:
    matchLabels: { app: chat }
  template:
    metadata:
      labels: { app: chat }
    spec:
      containers:
        - name: chat
          image: busybox:1
          # As the container's first process, httpd would ignore SIGTERM.
          command: [sh, -c, "trap exit TERM; httpd -f -p 8080 -h /www & wait"]
          readinessProbe: { tcpSocket: { port: 8080 }, periodSeconds: 1 }
          volumeMounts: [{ name: scripts, mountPath: /www/cgi-bin }]
      volumes: [{ name: scripts, configMap: { name: scripts, defaultMode: 493 } }] # 493 is rwxr-xr-x
---
apiVersion: v1
kind: Pod
metadata: { name: browser, namespace: tutorial }
spec:
  containers:
    - name: browser
      image: busybox:1
      command: [sh, -c, "trap exit TERM; sleep 86400 & wait"]
      volumeMounts: [{ name: scripts, mountPath: /usr/local/bin }]
  volumes: [{ name: scripts, configMap: { name: scripts, defaultMode: 493 } }]
