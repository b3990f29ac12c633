# Made by `make generate`; do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceslos.phasetune.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: phasetune.io
  scope: Namespaced
  names:
    kind: InferenceSLO
    plural: inferenceslos
    singular: inferenceslo
    shortNames:
    - islo
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Mode
      type: string
      jsonPath: .status.mode
    - name: Verdict
      type: string
      jsonPath: .status.verdict
    - name: Cause
      type: string
      jsonPath: .status.cause
    - name: In force
      type: string
      jsonPath: .status.inForce
    - name: Recommended
      type: string
      jsonPath: .status.recommended
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        required:
        - spec
        properties:
          spec:
            type: object
            required:
            - objectives
            - pools
            properties:
              objectives:
                type: object
                properties:
                  ttft:
                    type: object
                    additionalProperties:
                      type: string
                      pattern: "^(([0-9]+([.][0-9]+)?|[.][0-9]+) ?(us|\xB5s|ms|s|m|h))+$"
                      maxLength: 32
                      x-kubernetes-validations:
                      - rule: duration(self.replace(' ', '')) > duration('0s')
                        message: must be longer than zero
                    minProperties: 1
                    maxProperties: 8
                    x-kubernetes-validations:
                    - rule: self.all(k, k.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') && double(k.substring(1)) > 0.0)
                      message: a key must be a percentile, like p95
                    - rule: self.all(a, self.all(b, !a.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') || !b.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') || double(a.substring(1)) >= double(b.substring(1)) || duration(self[a].replace(' ', '')) <= duration(self[b].replace(' ', ''))))
                      message: a higher percentile has a tighter target than a lower one
                  tpot:
                    type: object
                    additionalProperties:
                      type: string
                      pattern: "^(([0-9]+([.][0-9]+)?|[.][0-9]+) ?(us|\xB5s|ms|s|m|h))+$"
                      maxLength: 32
                      x-kubernetes-validations:
                      - rule: duration(self.replace(' ', '')) > duration('0s')
                        message: must be longer than zero
                    minProperties: 1
                    maxProperties: 8
                    x-kubernetes-validations:
                    - rule: self.all(k, k.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') && double(k.substring(1)) > 0.0)
                      message: a key must be a percentile, like p95
                    - rule: self.all(a, self.all(b, !a.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') || !b.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') || double(a.substring(1)) >= double(b.substring(1)) || duration(self[a].replace(' ', '')) <= duration(self[b].replace(' ', ''))))
                      message: a higher percentile has a tighter target than a lower one
                  itl:
                    type: object
                    additionalProperties:
                      type: string
                      pattern: "^(([0-9]+([.][0-9]+)?|[.][0-9]+) ?(us|\xB5s|ms|s|m|h))+$"
                      maxLength: 32
                      x-kubernetes-validations:
                      - rule: duration(self.replace(' ', '')) > duration('0s')
                        message: must be longer than zero
                    minProperties: 1
                    maxProperties: 8
                    x-kubernetes-validations:
                    - rule: self.all(k, k.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') && double(k.substring(1)) > 0.0)
                      message: a key must be a percentile, like p95
                    - rule: self.all(a, self.all(b, !a.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') || !b.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') || double(a.substring(1)) >= double(b.substring(1)) || duration(self[a].replace(' ', '')) <= duration(self[b].replace(' ', ''))))
                      message: a higher percentile has a tighter target than a lower one
                  e2e:
                    type: object
                    additionalProperties:
                      type: string
                      pattern: "^(([0-9]+([.][0-9]+)?|[.][0-9]+) ?(us|\xB5s|ms|s|m|h))+$"
                      maxLength: 32
                      x-kubernetes-validations:
                      - rule: duration(self.replace(' ', '')) > duration('0s')
                        message: must be longer than zero
                    minProperties: 1
                    maxProperties: 8
                    x-kubernetes-validations:
                    - rule: self.all(k, k.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') && double(k.substring(1)) > 0.0)
                      message: a key must be a percentile, like p95
                    - rule: self.all(a, self.all(b, !a.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') || !b.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') || double(a.substring(1)) >= double(b.substring(1)) || duration(self[a].replace(' ', '')) <= duration(self[b].replace(' ', ''))))
                      message: a higher percentile has a tighter target than a lower one
                  queue:
                    type: object
                    additionalProperties:
                      type: string
                      pattern: "^(([0-9]+([.][0-9]+)?|[.][0-9]+) ?(us|\xB5s|ms|s|m|h))+$"
                      maxLength: 32
                      x-kubernetes-validations:
                      - rule: duration(self.replace(' ', '')) > duration('0s')
                        message: must be longer than zero
                    minProperties: 1
                    maxProperties: 8
                    x-kubernetes-validations:
                    - rule: self.all(k, k.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') && double(k.substring(1)) > 0.0)
                      message: a key must be a percentile, like p95
                    - rule: self.all(a, self.all(b, !a.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') || !b.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') || double(a.substring(1)) >= double(b.substring(1)) || duration(self[a].replace(' ', '')) <= duration(self[b].replace(' ', ''))))
                      message: a higher percentile has a tighter target than a lower one
                  byPromptTokens:
                    type: array
                    maxItems: 4
                    items:
                      type: object
                      required:
                      - ttft
                      properties:
                        above:
                          type: integer
                          enum:
                          - 256
                          - 512
                          - 1024
                          - 2048
                          - 4096
                          - 8192
                          - 16384
                          - 32768
                          - 65536
                          - 131072
                        upTo:
                          type: integer
                          enum:
                          - 256
                          - 512
                          - 1024
                          - 2048
                          - 4096
                          - 8192
                          - 16384
                          - 32768
                          - 65536
                          - 131072
                        ttft:
                          type: object
                          additionalProperties:
                            type: string
                            pattern: "^(([0-9]+([.][0-9]+)?|[.][0-9]+) ?(us|\xB5s|ms|s|m|h))+$"
                            maxLength: 32
                            x-kubernetes-validations:
                            - rule: duration(self.replace(' ', '')) > duration('0s')
                              message: must be longer than zero
                          minProperties: 1
                          maxProperties: 8
                          x-kubernetes-validations:
                          - rule: self.all(k, k.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') && double(k.substring(1)) > 0.0)
                            message: a key must be a percentile, like p95
                          - rule: self.all(a, self.all(b, !a.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') || !b.matches('^p[0-9]{1,2}([.][0-9]{1,4})?$') || double(a.substring(1)) >= double(b.substring(1)) || duration(self[a].replace(' ', '')) <= duration(self[b].replace(' ', ''))))
                            message: a higher percentile has a tighter target than a lower one
                      x-kubernetes-validations:
                      - rule: (has(self.above) || has(self.upTo)) && (!has(self.above) || !has(self.upTo) || self.above < self.upTo)
                        message: give upTo, above, or both with above the smaller
                minProperties: 1
              window:
                type: string
                pattern: "^(([0-9]+([.][0-9]+)?|[.][0-9]+) ?(us|\xB5s|ms|s|m|h))+$"
                maxLength: 32
                x-kubernetes-validations:
                - rule: duration(self.replace(' ', '')) > duration('0s')
                  message: must be longer than zero
              mode:
                type: string
                enum:
                - Observe
                - Recommend
                - Apply
              headroom:
                type: number
                minimum: 0
                maximum: 1
              overtakeLimit:
                type: string
                pattern: "^(([0-9]+([.][0-9]+)?|[.][0-9]+) ?(us|\xB5s|ms|s|m|h))+$"
                maxLength: 32
                x-kubernetes-validations:
                - rule: duration(self.replace(' ', '')) > duration('0s')
                  message: must be longer than zero
              gpus:
                type: object
                properties:
                  max:
                    type: integer
                    minimum: 1
                    maximum: 1000000000
                  pricePerHour:
                    type: number
                    minimum: 0
              pools:
                type: array
                maxItems: 2
                items:
                  type: object
                  properties:
                    name:
                      type: string
                      pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      maxLength: 253
                    role:
                      type: string
                      enum:
                      - both
                      - prefill
                      - decode
                    targetRef:
                      type: object
                      required:
                      - kind
                      - name
                      properties:
                        apiVersion:
                          type: string
                          pattern: ^([a-z0-9][-a-z0-9.]*/)?v[a-z0-9]+$
                          maxLength: 320
                        kind:
                          type: string
                          pattern: ^[A-Z][A-Za-z0-9]*$
                          maxLength: 63
                        name:
                          type: string
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          maxLength: 253
                    endpoints:
                      type: array
                      items:
                        type: string
                    gpusPerReplica:
                      type: integer
                      minimum: 1
                      maximum: 1000000000
                    manage:
                      type: array
                      maxItems: 16
                      items:
                        type: string
                        enum:
                        - knobs
                        - replicas
                        - order
                    replicas:
                      type: object
                      properties:
                        min:
                          type: integer
                          minimum: 0
                          maximum: 1000000000
                        max:
                          type: integer
                          minimum: 1
                          maximum: 1000000000
                      x-kubernetes-validations:
                      - rule: '!has(self.min) || !has(self.max) || self.min <= self.max'
                        message: min is above max
                    tokenBudget:
                      type: object
                      properties:
                        min:
                          type: integer
                          minimum: 1
                          maximum: 1000000000
                        max:
                          type: integer
                          minimum: 1
                          maximum: 1000000000
                      x-kubernetes-validations:
                      - rule: '!has(self.min) || !has(self.max) || self.min <= self.max'
                        message: min is above max
                    batchCap:
                      type: object
                      properties:
                        min:
                          type: integer
                          minimum: 1
                          maximum: 1000000000
                        max:
                          type: integer
                          minimum: 1
                          maximum: 1000000000
                      x-kubernetes-validations:
                      - rule: '!has(self.min) || !has(self.max) || self.min <= self.max'
                        message: min is above max
                    spareReplicas:
                      type: integer
                      minimum: 0
                      maximum: 1000
                    launch:
                      type: object
                      required:
                      - tokenBudget
                      - batchCap
                      properties:
                        tokenBudget:
                          type: integer
                          minimum: 1
                          maximum: 1000000000
                        batchCap:
                          type: integer
                          minimum: 1
                          maximum: 1000000000
                    routerQueue:
                      type: object
                      required:
                      - service
                      - port
                      - metric
                      properties:
                        service:
                          type: string
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          maxLength: 253
                        port:
                          type: integer
                          minimum: 1
                          maximum: 65535
                        metric:
                          type: string
                          pattern: ^[a-zA-Z_:][a-zA-Z0-9_:]*$
                  x-kubernetes-validations:
                  - rule: '!has(self.manage) || !(''order'' in self.manage) || ''knobs'' in self.manage'
                    message: order needs knobs in manage
                  - rule: '!has(self.endpoints)'
                    message: endpoints is refused in a cluster; use targetRef
                  - rule: '!has(self.batchCap) || !has(self.batchCap.min) || !has(self.tokenBudget) || !has(self.tokenBudget.max) || self.batchCap.min <= self.tokenBudget.max'
                    message: batchCap.min is above tokenBudget.max
                  - rule: has(self.targetRef)
                    message: targetRef is required
                minItems: 1
              schedules:
                type: array
                maxItems: 32
                items:
                  type: object
                  required:
                  - cron
                  - duration
                  properties:
                    cron:
                      type: string
                    timeZone:
                      type: string
                    duration:
                      type: string
                      pattern: "^(([0-9]+([.][0-9]+)?|[.][0-9]+) ?(us|\xB5s|ms|s|m|h))+$"
                      maxLength: 32
                      x-kubernetes-validations:
                      - rule: duration(self.replace(' ', '')) > duration('0s')
                        message: must be longer than zero
                    minReplicas:
                      type: integer
                      minimum: 1
                      maximum: 1000000000
                    pool:
                      type: string
                      pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      maxLength: 253
                    freezeKnobs:
                      type: boolean
                  x-kubernetes-validations:
                  - rule: has(self.minReplicas) || (has(self.freezeKnobs) && self.freezeKnobs)
                    message: add minReplicas or freezeKnobs
              idle:
                type: object
                required:
                - after
                properties:
                  after:
                    type: string
                    pattern: "^(([0-9]+([.][0-9]+)?|[.][0-9]+) ?(us|\xB5s|ms|s|m|h))+$"
                    maxLength: 32
                    x-kubernetes-validations:
                    - rule: duration(self.replace(' ', '')) > duration('0s')
                      message: must be longer than zero
                  wakeQuery:
                    type: string
                    minLength: 1
                    maxLength: 2000
                  wakeAnnotation:
                    type: boolean
                x-kubernetes-validations:
                - rule: duration(self.after.replace(' ', '')) >= duration('1m')
                  message: after must be 1m or more
            x-kubernetes-validations:
            - rule: self.pools.all(p, (has(p.replicas) && has(p.replicas.min) && p.replicas.min == 0) == has(self.idle))
              message: 'scaling to zero takes both idle.after and replicas.min: 0 in every pool'
            - rule: '!has(self.idle) || has(self.idle.wakeQuery) || (has(self.idle.wakeAnnotation) && self.idle.wakeAnnotation) || (has(self.schedules) && self.schedules.exists(s, has(s.minReplicas)))'
              message: nothing would wake it; add idle.wakeQuery, idle.wakeAnnotation or a schedule with minReplicas
            - rule: '!has(self.window) || (duration(self.window.replace('' '', '''')) >= duration(''30s'') && duration(self.window.replace('' '', '''')) <= duration(''1h''))'
              message: window must lie between 30s and 1h
            - rule: 'size(self.pools) == 1 ? !has(self.pools[0].role) || self.pools[0].role == ''both'' : [''prefill'', ''decode''].all(r, self.pools.exists(p, has(p.role) && p.role == r))'
              message: pools must be one of role both, or one of role prefill and one of role decode
            - rule: size(self.pools) == 1 || !has(self.pools[0].name) || !has(self.pools[1].name) || self.pools[0].name != self.pools[1].name
              message: two pools share a name
            - rule: '!has(self.gpus) || !has(self.gpus.max) || self.pools.map(p, (has(p.replicas) && has(p.replicas.min) && p.replicas.min > 0 ? p.replicas.min : 1) * (has(p.gpusPerReplica) ? p.gpusPerReplica : 1)).sum() <= self.gpus.max'
              message: the pools' minimum replicas need more than gpus.max
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
