# One raytrain run as a KubeRay RayJob (KubeRay 1.6 or later). It has not been launched. See docs/clusters.md.
#
# Build an image from rayproject/ray:2.61.0-py311-gpu with raytrain installed and your project in /home/ray/project,
# put its name and your bucket below, and give the service account `raytrain` access to that bucket. Then:
#   kubectl apply -f rayjob.yaml
# A job that is applied again resumes from the checkpoints on S3.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raytrain
spec:
  entrypoint: >-
    raytrain train /home/ray/project/config.yaml
    -o output=s3://my-bucket/exp/first -o cluster.device=gpu -o 'cluster.workers=[2,4]'
  shutdownAfterJobFinishes: true
  backoffLimit: 2 # for a lost head; raytrain itself retries lost workers
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token # KubeRay makes a token, keeps it in a Secret and gives it to every pod
    headGroupSpec:
      serviceType: ClusterIP # the dashboard is reachable only inside Kubernetes, and only with the token
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          serviceAccountName: raytrain
          containers:
            - name: head
              image: &image my-project:latest
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"} # time for the last save
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 2
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: raytrain
            terminationGracePeriodSeconds: 120
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: 1}
