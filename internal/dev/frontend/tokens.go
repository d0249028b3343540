package frontend

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Principal is who calls with the credentials of [Server.Env].
const Principal = "tideline@test-project.iam.gserviceaccount.com"

const cloudScope = "https://www.googleapis.com/auth/cloud-platform"

var errUnauthenticated = status.Error(codes.Unauthenticated, "Request had invalid authentication credentials. "+
	"Expected OAuth 2 access token, login cookie or other valid authentication credential.")

// tokens is the mock of Google's token service, and knows whose a token is.
type tokens struct {
	server *httptest.Server
	life   time.Duration
	// credentialsFile is of the kind that a federated login leaves. Unlike a user's
	// or a service account's, it has Spanner's clients ask the URL that it names.
	credentialsFile string
	refreshToken    string

	mu       sync.Mutex
	expiries map[string]time.Time      // by token
	keys     map[string]*rsa.PublicKey // by principal
	refusing bool
}

func startTokens(dir string, identity identity, life time.Duration) (*tokens, error) {
	t := &tokens{
		life: life, credentialsFile: filepath.Join(dir, "credentials.json"), refreshToken: rand.Text(),
		expiries: map[string]time.Time{}, keys: map[string]*rsa.PublicKey{},
	}
	t.server = httptest.NewUnstartedServer(t)
	t.server.TLS = identity.tlsConfig()
	t.server.StartTLS()
	return t, writeJSON(t.credentialsFile, map[string]string{
		"type": "external_account_authorized_user", "token_url": t.server.URL,
		"client_id": "tideline", "client_secret": "none", "refresh_token": t.refreshToken,
	})
}

func writeJSON(path string, fields map[string]string) error {
	data, err := json.Marshal(fields)
	if err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o600)
}

func (t *tokens) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	known := r.PostFormValue("refresh_token") == t.refreshToken
	t.mu.Lock()
	defer t.mu.Unlock()
	if !known || t.refusing {
		http.Error(w, `{"error": "invalid_grant", "error_description": "Token has been expired or revoked."}`,
			http.StatusBadRequest)
		return
	}
	token := rand.Text()
	t.expiries[token] = time.Now().Add(t.life)
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(struct {
		Token   string `json:"access_token"`
		Type    string `json:"token_type"`
		Seconds int    `json:"expires_in"`
	}{token, "Bearer", int(t.life.Seconds())})
}

// authenticate returns the principal that an authorization header stands for.
func (t *tokens) authenticate(header string) (string, error) {
	token, isBearer := strings.CutPrefix(header, "Bearer ")
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case !isBearer:
		return "", errUnauthenticated
	case time.Now().Before(t.expiries[token]):
		return Principal, nil
	default:
		return t.verifyJWT(token)
	}
}

// verifyJWT checks a token that a client has signed itself, with a service account's key.
func (t *tokens) verifyJWT(token string) (string, error) {
	parts := strings.Split(token, ".")
	if len(parts) != 3 {
		return "", errUnauthenticated
	}
	var claims struct {
		Issuer string `json:"iss"`
		Scope  string `json:"scope"`
		Expiry int64  `json:"exp"`
	}
	payload, _ := base64.RawURLEncoding.DecodeString(parts[1]) // the signature's check finds any damage
	signature, _ := base64.RawURLEncoding.DecodeString(parts[2])
	if err := json.Unmarshal(payload, &claims); err != nil {
		return "", errUnauthenticated
	}
	key, digest := t.keys[claims.Issuer], sha256.Sum256([]byte(parts[0]+"."+parts[1]))
	if key == nil || rsa.VerifyPKCS1v15(key, crypto.SHA256, digest[:], signature) != nil {
		return "", errUnauthenticated
	}
	if time.Now().Unix() >= claims.Expiry || !slices.Contains(strings.Fields(claims.Scope), cloudScope) {
		return "", errUnauthenticated
	}
	return claims.Issuer, nil
}

// NewKey makes a service account's key file, and returns the variable that has a
// process use it, to put after [Server.Env]. With such a key Spanner's clients sign their
// own tokens, and never ask the mock. A principal's earlier key stops working.
func (s *Server) NewKey(principal string) (variable string, err error) {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if err != nil {
		return "", err
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return "", err
	}
	s.tokens.mu.Lock()
	defer s.tokens.mu.Unlock()
	s.tokens.keys[principal] = &key.PublicKey
	id := rand.Text()
	path := filepath.Join(s.dir, id+".json")
	return "GOOGLE_APPLICATION_CREDENTIALS=" + path, writeJSON(path, map[string]string{
		"type": "service_account", "client_email": principal, "token_uri": s.tokens.server.URL, "private_key_id": id,
		"private_key": string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})),
	})
}

// RefuseTokens has the mock issue no tokens, or issue them again.
func (s *Server) RefuseTokens(refuse bool) {
	s.tokens.mu.Lock()
	defer s.tokens.mu.Unlock()
	s.tokens.refusing = refuse
}

// Tokens counts the tokens that the mock has issued, and those of them that are still valid.
func (s *Server) Tokens() (issued, valid int) {
	s.tokens.mu.Lock()
	defer s.tokens.mu.Unlock()
	for _, expiry := range s.tokens.expiries {
		if time.Now().Before(expiry) {
			valid++
		}
	}
	return len(s.tokens.expiries), valid
}
