apiVersion: apps/v1
kind: StatefulSet
metadata: {name: postgres}
spec:
  selector:
    matchLabels: {app: postgres}
  template:
    metadata:
      labels: {app: postgres}
    spec:
      # The test reaches it through a port of the guest.
      hostNetwork: true
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 300
      securityContext: {runAsUser: 999, runAsGroup: 999, fsGroup: 999}
      containers:
        - name: postgres
          image: localhost/postgres:test
          env:
            - {name: PGDATA, value: /data/postgres}
          args:
            - |
              PATH=/usr/lib/postgresql/15/bin:$PATH
              test -e $PGDATA || initdb --data-checksums --auth=trust
              busybox chmod 700 $PGDATA
              echo 'host all all all trust' >$PGDATA/pg_hba.conf
              postgres -h 0.0.0.0 -k /tmp -c jit=off &
              trap "kill -INT $!; wait" TERM
              wait
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        storageClassName: mica-mirrored
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
