package fleet

import "testing"

func TestWhichProbesMayHang(t *testing.T) {
	for want, commands := range map[Hang][][]string{
		NoHang: {
			{"pg_isready", "-U", "postgres"},
			{"/bin/grpc_health_probe", "-addr=:50051"},
			{"/bin/sh", "-c", `exec pg_isready -U "postgres" -h 127.0.0.1 -p 5432`},
			{"env", "PGUSER=app", "pg_isready"},
		},
		HangsIfScript: {{"/app/healthcheck"}, {"rabbitmq-diagnostics", "ping"}, {"bash", "-ec", "exec /ready\n"}, {"env"}},
		MayHang: {
			{"/health/ping.sh", "5"},
			{"sh", "-c", "redis-cli ping"},
			{"sh", "/probe"},
			{"/bin/bash", "-ec", "exec curl -s localhost | grep ok"},
			{"sh", "-c", `exec pg_isready -U "$(cat /user)"`},
			{"timeout", "5", "cat", "/ready"},
			{"/usr/bin/env", "bash", "-c", "check"},
		},
	} {
		for _, command := range commands {
			if got := hangOf(command); got != want {
				t.Errorf("%q: want %s, got %s", command, want, got)
			}
		}
	}
}
