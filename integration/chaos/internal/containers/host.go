package containers

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"
)

const commandTimeout = time.Minute

// checkHost names whatever a cluster needs and this machine lacks.
func checkHost(ctx context.Context) error {
	if runtime.GOOS != "linux" {
		return errors.New("chaos needs Linux, with the Docker engine on the same machine")
	}
	var missing []string
	if os.Geteuid() != 0 {
		missing = append(missing, "root, to filter the containers' packets and mount their disks")
	}
	for _, need := range []struct{ program, from string }{
		{"docker", "docker.io"}, {"nft", "nftables"}, {"nsenter", "util-linux"}, {"mount", "mount"},
	} {
		if _, err := exec.LookPath(need.program); err != nil {
			missing = append(missing, fmt.Sprintf("%s (apt-get install %s)", need.program, need.from))
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("chaos needs %s", strings.Join(missing, "; "))
	}
	if _, err := docker(ctx, "version"); err != nil {
		return fmt.Errorf("chaos needs a running Docker engine: %w", err)
	}
	return nil
}

// execute runs a program, unless ctx has ended. Neither ctx nor the terminal's
// interrupt stops one that has begun: the engine would finish its work regardless,
// perhaps after Close had looked for the result.
func execute(ctx context.Context, stdin io.Reader, stdout, stderr io.Writer, program string, args ...string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), commandTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s %s: %w", program, strings.Join(args, " "), err)
	}
	return nil
}

// run executes a program and returns its output.
func run(ctx context.Context, stdin, program string, args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	if err := execute(ctx, strings.NewReader(stdin), &stdout, &stderr, program, args...); err != nil {
		return "", fmt.Errorf("%w: %s", err, bytes.TrimSpace(stderr.Bytes()))
	}
	return strings.TrimSpace(stdout.String()), nil
}

func docker(ctx context.Context, args ...string) (string, error) {
	return run(ctx, "", "docker", args...)
}
