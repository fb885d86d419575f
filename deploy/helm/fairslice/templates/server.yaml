{{- $scheme := ternary "HTTPS" "HTTP" (not (empty .Values.service.tlsSecret)) }}
{{- $webhook := printf "%s-webhook" .Release.Name }}
{{- $tls := dig "data" dict (lookup "v1" "Secret" .Release.Namespace $webhook) }}
{{- if not $tls }}
{{- $host := printf "%s.%s.svc" $webhook .Release.Namespace }}
{{- $made := genSelfSignedCert $host nil (list $host) 36500 }}
{{- $tls = dict "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.replicas }}
  # Only the leader is ready, so a rollout must not wait for the others to be.
  strategy:
    rollingUpdate: {maxUnavailable: 100%, maxSurge: 0}
  progressDeadlineSeconds: 2147483647
  selector:
    matchLabels:
      {{- include "fairslice.server" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "fairslice.server" . | nindent 8 }}
      annotations:
        checksum/cluster: {{ toYaml .Values.cluster | sha256sum }}
        checksum/webhook: {{ index $tls "tls.crt" | sha256sum }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      # They would be named FAIRSLICE_*.
      enableServiceLinks: false
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        {{- if eq .Values.data.accessMode "ReadWriteMany" }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "fairslice.server" . | nindent 20 }}
        {{- else }}
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "fairslice.server" . | nindent 18 }}
        {{- end }}
      containers:
        - name: server
          image: {{ .Values.image | quote }}
          args:
            - serve
            - --engine=kubernetes
            - --engine-config=/etc/fairslice/cluster-in-pod.yaml
            - --data-dir=/data/fairslice
            - --host=0.0.0.0
            - --port=8642
            - --log-format=json
            {{- if .Values.lab }}
            - --config=/etc/fairslice/lab.yaml
            {{- end }}
            {{- if .Values.shadow }}
            - --shadow
            {{- end }}
            {{- if .Values.service.tlsSecret }}
            - --tls-cert=/etc/fairslice-tls/tls.crt
            - --tls-key=/etc/fairslice-tls/tls.key
            {{- else }}
            - --allow-plain-http
            {{- end }}
            {{- if .Values.notificationChannelsSecret }}
            - --notification-channels=/etc/fairslice-channels/channels.yaml
            {{- end }}
            {{- with .Values.publicUrl }}
            - {{ printf "--public-url=%s" . | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            - name: FAIRSLICE_SERVE_DATABASE
              valueFrom:
                secretKeyRef:
                  name: {{ .Values.postgres.externalSecret | default (printf "%s-postgres" .Release.Name) }}
                  key: url
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: api, containerPort: 8642}
            - {name: webhook, containerPort: 8643}
          startupProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /readyz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 2
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- include "fairslice.hardened" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/fairslice, readOnly: true}
            - {name: webhook, mountPath: /etc/fairslice-webhook, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.service.tlsSecret }}
            - {name: tls, mountPath: /etc/fairslice-tls, readOnly: true}
            {{- end }}
            {{- if .Values.notificationChannelsSecret }}
            - {name: channels, mountPath: /etc/fairslice-channels, readOnly: true}
            {{- end }}
      volumes:
        {{- with .Values.notificationChannelsSecret }}
        - {name: channels, secret: {secretName: {{ . | quote }}}}
        {{- end }}
        - {name: config, configMap: {name: {{ .Release.Name }}}}
        - {name: webhook, secret: {secretName: {{ $webhook }}}}
        - {name: data, persistentVolumeClaim: {claimName: {{ .Release.Name }}-data}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.service.tlsSecret }}
        - {name: tls, secret: {secretName: {{ . | quote }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "fairslice.server" . | nindent 4 }}
  ports:
    - {name: api, port: {{ .Values.service.port }}, targetPort: api}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}-data
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.data.accessMode }}]
  {{- with .Values.data.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.data.size }}}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $webhook }}
  namespace: {{ .Release.Namespace }}
type: kubernetes.io/tls
data: {{ toJson $tls }}
{{- if and .Values.replicas (not .Values.shadow) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $webhook }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    {{- include "fairslice.server" . | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ .Release.Name }}
webhooks:
  # While the webhook is away, fairslice binds new pods itself. It cannot do so for those with claims.
  {{- range $policy, $claims := dict "Ignore" "== 0" "Fail" "> 0" }}
  - name: {{ lower $policy }}.gate.fairslice.scheduler
    failurePolicy: {{ $policy }}
    timeoutSeconds: 5
    sideEffects: None
    reinvocationPolicy: IfNeeded
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: {{ $webhook }}, namespace: {{ $.Release.Namespace }}, path: /pods}
      caBundle: {{ index $tls "tls.crt" }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    matchConditions:
      - name: names-fairslice
        expression: >-
          object.spec.?schedulerName.orValue('') == '{{ $.Values.cluster.scheduler_name }}' &&
            size(object.spec.?resourceClaims.orValue([])) {{ $claims }}
      - name: needs-kube-scheduler
        expression: >-
          {{- include "fairslice.needsBinder" $ | nindent 10 }}
  {{- end }}
{{- end }}
