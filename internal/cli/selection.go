package cli

import (
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

// shortIDLength is how much of a hash is shown. Any prefix that is unique selects.
const shortIDLength = 10

func shortID(id string) string { return id[:min(len(id), shortIDLength)] }

// choose returns the items that the prefixes name, in the items' own order. It
// returns none unless each prefix names exactly one.
func choose[T any](items []T, idOf func(T) string, prefixes []string, noun, hint string) ([]T, error) {
	chosen := map[string]bool{}
	for _, prefix := range prefixes {
		matches := slices.DeleteFunc(slices.Clone(items), func(item T) bool {
			return prefix == "" || !strings.HasPrefix(idOf(item), strings.ToLower(prefix))
		})
		switch len(matches) {
		case 0:
			return nil, failf(exitNotFound, "there is no %s %q; %s", noun, prefix, hint)
		case 1:
			chosen[idOf(matches[0])] = true
		default:
			return nil, failf(exitBadInput, "%q is the start of %s; give more of it",
				prefix, quantity(len(matches), noun))
		}
	}
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !chosen[idOf(item)] }), nil
}

// idsOrAll makes a command take a name, and then either IDs or --all.
func idsOrAll(command *cobra.Command, all *bool, usage string) *cobra.Command {
	command.Flags().BoolVar(all, "all", false, usage)
	command.Args = func(command *cobra.Command, args []string) error {
		if len(args) > 0 && *all == (len(args) > 1) {
			return errors.New("give either IDs or --all: " + command.UseLine())
		}
		return arguments(1, unlimited)(command, args)
	}
	return command
}

// listing makes a command that lists, and also has that as its subcommand list.
func listing(use, summary string, list func(*cobra.Command) *cobra.Command, others ...*cobra.Command) *cobra.Command {
	parent := list(&cobra.Command{Use: use + " NAME"})
	parent.AddCommand(list(&cobra.Command{Use: "list NAME"}))
	parent.AddCommand(others...)
	parent.Short = summary
	return parent
}
