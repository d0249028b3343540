package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"strings"
)

// consent says what a command would destroy, and asks a person unless yes is set.
func (a *app) consent(ctx context.Context, yes bool, consequence, question string) error {
	if yes {
		return nil
	}
	if !isTerminal(a.stdin) {
		return failf(exitBadInput, "%s\nThere is no terminal to ask on; pass --yes to go ahead.", consequence)
	}
	a.notef("%s", consequence)
	fmt.Fprintf(a.stderr, "%s [y/N] ", question)
	answers := make(chan string, 1)
	go func() { // a read from a terminal cannot be cancelled
		line, _ := bufio.NewReader(a.stdin).ReadString('\n') // the end of input is a no
		answers <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case answer := <-answers:
		if answer == "y" || answer == "yes" {
			return nil
		}
	case <-ctx.Done():
		fmt.Fprintln(a.stderr)
	}
	return errDeclined
}

var errDeclined = errors.New("nothing was changed")
