package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/term"

	"github.com/quire-mq/quire/cmd/quire/internal/stdio"
)

// confirm asks the person at the terminal, and fails unless they agree.
func confirm(ctx context.Context, question string) error {
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		return usagef("there is no terminal to ask at; add --yes to go ahead")
	}
	fmt.Fprint(os.Stderr, printable(question), " [y/N] ")
	answer, err := bufio.NewReader(stdio.NewReader(ctx, os.Stdin)).ReadString('\n')
	if err != nil {
		fmt.Fprintln(os.Stderr)
	} else if answer = strings.ToLower(strings.TrimSpace(answer)); answer == "y" || answer == "yes" {
		return nil
	}
	return errors.New("not confirmed; nothing was changed")
}
