# Made by `make generate`; do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpubudgets.phasetune.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: phasetune.io
  scope: Cluster
  names:
    kind: GPUBudget
    plural: gpubudgets
    singular: gpubudget
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Mode
      type: string
      jsonPath: .spec.mode
    - name: GPUs
      type: integer
      jsonPath: .spec.gpus
    - name: In use
      type: integer
      jsonPath: .status.gpusInUse
    - name: For all
      type: integer
      jsonPath: .status.gpusForAll
    - name: Held back
      type: integer
      jsonPath: .status.heldBack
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
            - gpus
            - groups
            properties:
              gpus:
                type: integer
                minimum: 0
                maximum: 1000000
              mode:
                type: string
                enum:
                - Recommend
                - Apply
              groups:
                type: array
                minItems: 1
                maxItems: 64
                items:
                  type: object
                  required:
                  - name
                  - slos
                  properties:
                    name:
                      type: string
                      pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      maxLength: 63
                    priority:
                      type: integer
                      minimum: -1000000000
                      maximum: 1000000000
                    minGpus:
                      type: integer
                      minimum: 0
                      maximum: 1000000
                    slos:
                      type: array
                      minItems: 1
                      maxItems: 256
                      items:
                        type: object
                        required:
                        - namespace
                        properties:
                          namespace:
                            type: string
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            maxLength: 253
                          name:
                            type: string
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            maxLength: 253
            x-kubernetes-validations:
            - rule: self.groups.all(a, self.groups.exists_one(b, a.name == b.name))
              message: two groups share a name
            - rule: 'self.groups.map(g, has(g.minGpus) ? g.minGpus : 0).sum() <= self.gpus'
              message: the groups' minGpus add up to more than gpus
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
