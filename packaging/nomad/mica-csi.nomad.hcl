# Runs mica's CSI driver on every Linux client that has the raw_exec driver.
#
# The daemon is the host's own service, from `mica service setup`. So stopping or updating this job
# does not touch a volume that is in use.

variable "nomad_data_dir" {
  description = "The data_dir of the Nomad clients."
  type        = string
  default     = "/opt/nomad/data"
}

variable "mica" {
  description = "The path of the mica program on the clients."
  type        = string
  default     = "/usr/bin/mica"
}

variable "mica_root" {
  description = "The daemon's state directory."
  type        = string
  default     = "/var/lib/mica"
}

job "mica-csi" {
  type = "system"
  # Volumes cannot be released without the driver, so no workload may preempt it.
  priority = 90

  constraint {
    attribute = "${attr.kernel.name}"
    value     = "linux"
  }

  group "driver" {
    restart {
      attempts = 5
      interval = "1m"
      delay    = "2s"
      mode     = "delay"
    }

    task "driver" {
      driver = "raw_exec"

      # Nomad names the socket in CSI_ENDPOINT.
      config {
        command = var.mica
        args    = ["csi", "--no-start", "--root", var.mica_root]
      }

      csi_plugin {
        id   = "mica"
        type = "monolith"
        # The daemon mounts the volumes, so Nomad has to name their paths as the host knows them.
        stage_publish_base_dir = "${var.nomad_data_dir}/client/csi/monolith/mica"
        # After a power cut, the daemon checks its logs before it answers.
        health_timeout = "5m"
      }

      resources {
        cpu    = 100
        memory = 128
      }
    }
  }
}
