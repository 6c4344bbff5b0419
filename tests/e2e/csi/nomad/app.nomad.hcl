# Notes on its volume which client it runs on, and then waits.
job "app" {
  group "app" {
    volume "data" {
      type            = "csi"
      source          = "data"
      access_mode     = "single-node-writer"
      attachment_mode = "file-system"
    }

    reschedule {
      delay          = "5s"
      delay_function = "constant"
      unlimited      = true
    }

    task "app" {
      driver = "exec"
      user   = "nobody"

      volume_mount {
        volume      = "data"
        destination = "/data"
      }

      config {
        command = "/busybox"
        args = [
          "sh", "-c",
          "echo ${node.unique.name} >>/data/runs && /busybox sync /data/runs /data && /busybox touch /data/${NOMAD_ALLOC_ID} && exec /busybox sleep 3600",
        ]
      }

      kill_signal = "SIGKILL"

      resources {
        cpu    = 100
        memory = 32
      }
    }
  }
}
